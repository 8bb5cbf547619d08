//! `--push`, against a server of our own on loopback and, when one is named, a real Pyroscope.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use stackweave::format::input;
use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{Line, java, stackweave, tool, words, workload};

use crate::shared;

/// The head and the body of each request that was taken.
type Taken = Arc<Mutex<Vec<(String, Vec<u8>)>>>;

/// Answers with these statuses in turn, and then with the last. 0 stalls, and 1 hangs up.
fn serve(statuses: &'static [u16]) -> (String, Taken) {
    let (listener, taken) = (TcpListener::bind("127.0.0.1:0").unwrap(), Taken::default());
    let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), taken.clone());
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for (stream, status) in
            listener.incoming().flatten().zip(statuses.iter().chain(std::iter::repeat(statuses.last().unwrap())))
        {
            let mut reader = BufReader::new(stream);
            let head: Vec<String> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
            let (head, mut body) = (head.join("\n"), vec![0; length]);
            let _ = reader.read_exact(&mut body);
            shared.lock().unwrap().extend((*status == 200).then(|| (head.clone(), body)));
            let reason =
                format!("quota of {}", head.lines().find(|line| line.starts_with("authorization")).unwrap_or_default());
            match status {
                0 => stalled.push(reader),
                1 => {}
                _ => {
                    _ = write!(
                        reader.get_mut(),
                        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{reason}",
                        reason.len()
                    )
                }
            }
        }
    });
    (url, taken)
}

fn record(url: &str, flags: &str, seconds: f64) -> Line {
    let own = format!(
        "record -F 500 --push {url} --spool spool --service shop --label env=test --tenant team {flags} -- {} {seconds}",
        workload("known")
    );
    [words("env STACKWEAVE_PUSH_TOKEN=s3cr3t"), stackweave(&own)].concat()
}

fn samples(taken: &Taken) -> f64 {
    let total = |(_, body): &(String, Vec<u8>)| {
        #[allow(deprecated)]
        input::read_from(Box::new(&body[..]), "body", &Default::default()).unwrap().profile.total(0)
    };
    taken.lock().unwrap().iter().map(total).sum::<u64>() as f64 / 2e6
}

fn on_disk(scratch: &Scratch) -> f64 {
    scratch
        .names()
        .iter()
        .filter(|name| name.ends_with(".folded"))
        .map(|name| Stacks(scratch.read(name)).weight(""))
        .sum()
}

#[test]
fn a_server_that_fails_stalls_and_recovers_gets_every_window() {
    let _machine = shared();
    let (scratch, (url, taken)) = (Scratch::default(), serve(&[500, 200, 429, 1, 200, 0, 200]));
    let first = scratch.run(&record(&url, "--every 0.3 -o a-%n.folded", 3.0));
    assert!(
        first.stderr().contains("not sent yet")
            && first.stderr().contains(" 0 lost")
            && !first.stderr().contains("s3cr3t"),
        "{first}"
    );
    scratch.run(&record(&url, "-o b.folded", 0.2));
    assert_eq!(samples(&taken), on_disk(&scratch));
    let head = taken.lock().unwrap()[0].0.clone();
    for part in [
        "POST /ingest?name=shop%7Benv%3Dtest",
        "host%3D",
        "pid%3D",
        "format=pprof",
        "authorization: Bearer s3cr3t",
        "x-scope-orgid: team",
    ] {
        assert!(head.contains(part), "no {part} in {head}");
    }
}

#[test]
fn a_refusal_is_reported_with_its_reason_and_the_spool_is_bounded() {
    let _machine = shared();
    let scratch = Scratch::default();
    scratch.refuses(&record(&serve(&[400]).0, "", 0.1), "400 Bad Request: quota of authorization: Bearer ***");
    let mut run = scratch.start(&record(&serve(&[503]).0, "--every 0.1 --spool-size 0.003", 600.0));
    run.wait_to_say("oldest windows were dropped");
    assert!(std::fs::read_dir(scratch.path("spool")).unwrap().count() < 15);
}

#[test]
fn filters_on_a_process_s_name_apply_to_what_is_pushed() {
    let _machine = shared();
    for (filter, is_sent) in [("--include ^known$", true), ("--exclude ^known$", false)] {
        let (scratch, (url, taken)) = (Scratch::default(), serve(&[200]));
        scratch.run(&record(&url, &format!("{filter} -o a.folded"), 0.2));
        assert_eq!((samples(&taken), on_disk(&scratch) > 20.0), (on_disk(&scratch), is_sent));
    }
}

#[test]
fn tls_is_verified_and_basic_credentials_come_from_a_file() {
    let _machine = shared();
    let scratch = Scratch::default();
    let subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    scratch.run(&words(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate {subject}"
    )));
    let server = "const read = require('fs').readFileSync, server = require('https').createServer({key: read('key'), cert: read('certificate')}, (request, response) => \
        { console.log(request.headers.authorization); request.resume().on('end', () => response.end()); }).listen(0, '127.0.0.1', () => console.log('ready', server.address().port))";
    let server = scratch.ready(&[tool("node22/bin/node"), "-e".into(), server.into()]);
    scratch.write("credentials", "\u{feff}me:pw\r\n");
    let line = record(&format!("https://127.0.0.1:{}", server.number_after("ready")), "--credentials credentials", 0.1);
    scratch.start(&line).wait_to_say("invalid peer certificate");
    scratch.run(&[words("env SSL_CERT_FILE=certificate"), line].concat());
    assert!(server.stdout().contains("Basic bWU6cHc="), "{server}");
}

/// Set `STACKWEAVE_PYROSCOPE` to a server's address, as in `127.0.0.1:4040`, and pass `--ignored`.
#[test]
#[ignore = "it needs a Pyroscope server"]
fn a_real_pyroscope_gives_the_same_totals_back() {
    let (scratch, address) = (Scratch::default(), std::env::var("STACKWEAVE_PYROSCOPE").expect("STACKWEAVE_PYROSCOPE"));
    let service = format!("test-{}", std::process::id());
    let flags = format!(
        "record -F 500 -e cpu -e offcpu -e alloc --every 1 -o %e-%n.folded --push http://{address} --spool spool --service {service} --"
    );
    scratch.run(&[stackweave(&flags), java(21, "Known gc 3")].concat());
    let kinds = [
        ("cpu", "process_cpu:cpu:nanoseconds:cpu:nanoseconds", 2e6),
        ("offcpu", "block:block_duration:nanoseconds:block_duration:nanoseconds", 1e3),
        ("alloc", "memory:alloc_space:bytes:alloc_space:bytes", 1.0),
    ];
    for (event, kind, factor) in kinds {
        let expected: f64 = scratch
            .names()
            .iter()
            .filter(|name| name.starts_with(event))
            .map(|name| Stacks(scratch.read(name)).weight("") * factor)
            .sum();
        let total = || {
            let mut stream = TcpStream::connect(&address).ok()?;
            write!(stream, "GET /pyroscope/render?from=now-1h&until=now&query={kind}%7Bservice_name=%22{service}%22%7D HTTP/1.0\r\n\r\n").ok()?;
            let answer: serde_json::Value =
                serde_json::from_str(std::io::read_to_string(stream).ok()?.split_once("\r\n\r\n")?.1).ok()?;
            answer["flamebearer"]["numTicks"].as_f64()
        };
        assert!(expected > 0.0);
        wait_for(&format!("{expected} of {event}, not {:?}", total()), || total().filter(|total| *total == expected));
    }
}
