//! Load for the services among the workloads.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::process::Running;

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Sends requests to a service that has printed its port, for as long as `work` takes.
pub fn under_load<T>(service: &Running, work: impl FnOnce() -> T) -> T {
    let mut stream =
        TcpStream::connect(("127.0.0.1", service.number_after("ready") as u16)).expect("the service listens");
    let requests = ["/", "/", "/?q=1", "/fail"]
        .map(|path| format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
        .concat()
        .repeat(4);
    let done = AtomicBool::new(false);
    let send = || {
        let mut buffer = vec![0; 1 << 16];
        while !done.load(Ordering::Relaxed) && stream.write_all(requests.as_bytes()).is_ok() {
            let mut answers = Vec::<u8>::new();
            while answers.windows(8).filter(|bytes| bytes == b"HTTP/1.1").count() < 16 {
                let Ok(length @ 1..) = stream.read(&mut buffer) else { return };
                answers.extend(&buffer[..length]);
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(send);
        let _stop = Stop(&done);
        work()
    })
}

/// The same over several connections.
pub fn under_loads<T>(service: &Running, connections: usize, work: impl FnOnce() -> T) -> T {
    fn nested<'a, T>(service: &'a Running, connections: usize, work: Box<dyn FnOnce() -> T + 'a>) -> T {
        if connections == 0 { work() } else { under_load(service, || nested(service, connections - 1, work)) }
    }
    nested(service, connections, Box::new(work))
}
