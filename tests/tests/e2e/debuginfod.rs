//! Debug files from a debuginfod server of our own, on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Sender, channel};

use nix::sys::signal::Signal;
use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{Line, stackweave, words, workload};

use crate::shared;

/// It has the debug file of `known`, whose copy `stripped` is, and holds it back until it is told to go on.
fn serve(scratch: &Scratch) -> (Line, Sender<()>) {
    scratch.run(&words(&format!("strip -o stripped {}", workload("known"))));
    let notes = scratch.run(&words("readelf -n stripped")).stdout();
    let wanted =
        format!("GET /buildid/{}/debuginfo ", notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap());
    let (listener, (go_on, told)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let environment =
        format!("env DEBUGINFOD_URLS=http://{}/ DEBUGINFOD_CACHE_PATH=cache", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let is_there = head[0].starts_with(&wanted) && told.recv().is_ok();
            let (status, body) =
                if is_there { (200, std::fs::read(workload("known")).unwrap()) } else { (404, Vec::new()) };
            let _ = write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n", body.len())
                .and_then(|()| stream.write_all(&body));
        }
    });
    (words(&environment), go_on)
}

#[test]
fn a_stripped_program_is_named_from_the_server_and_then_from_the_cache() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let (environment, go_on) = serve(&scratch);
    go_on.send(()).unwrap();
    for environment in [environment, words("env DEBUGINFOD_URLS= DEBUGINFOD_CACHE_PATH=cache")] {
        let run =
            scratch.run(&[environment, stackweave(&format!("record {OUTPUTS} -F 500 -- ./stripped 0.2"))].concat());
        Recording::from(&scratch, run).stacks.assert_share("main;shop::", 80.0..);
    }
}

#[test]
fn a_slow_server_holds_no_window_up_and_names_the_later_ones() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let (environment, go_on) = serve(&scratch);
    let mut run =
        scratch.start(&[environment, stackweave("record -F 500 --every 0.2 -o %n.folded -- ./stripped 600")].concat());
    run.wait_to_say("wrote 1.folded");
    Stacks(scratch.read("1.folded")).assert_share(r"\[stripped\]", 80.0..);
    go_on.send(()).unwrap();
    let is_named = |name: &String| name.ends_with(".folded") && scratch.read(name).contains("main;shop::");
    wait_for("a window with names", || scratch.names().into_iter().find(is_named));
    run.signal(Signal::SIGTERM);
    run.wait();
}
