//! `--push`, against a server of our own on loopback and, when one is named, a real Pyroscope or Collector.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use stackweave::format::input;
use stackweave::profile::{Frame, Kind, Metric, Owner, Profile};
use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::Stacks;
use stackweave_tests::tools::{Line, java, stackweave, tool, words, workload};

use crate::shared;

/// The head and the body of each request that was taken.
type Taken = Arc<Mutex<Vec<(String, Vec<u8>)>>>;

/// Answers with these statuses in turn, and then with the last. 0 stalls, and 1 hangs up.
fn serve(statuses: &'static [u16]) -> (String, Taken) {
    let mut statuses = statuses.iter().chain(std::iter::repeat(statuses.last().unwrap()));
    serve_by(move |_, _| *statuses.next().unwrap())
}

/// `judge` gives the status for a request's head and body.
fn serve_by(mut judge: impl FnMut(&str, &[u8]) -> u16 + Send + 'static) -> (String, Taken) {
    let (listener, taken) = (TcpListener::bind("127.0.0.1:0").unwrap(), Taken::default());
    let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), taken.clone());
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(stream);
            let head: Vec<String> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
            let (head, mut body) = (head.join("\n"), vec![0; length]);
            let _ = reader.read_exact(&mut body);
            let status = judge(&head, &body);
            shared.lock().unwrap().extend((status == 200).then(|| (head.clone(), body)));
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
    let (scratch, (url, taken)) = (Scratch::default(), serve(&[500, 200, 429, 422, 200, 1, 200, 0, 200]));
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

fn inflated(body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(body).read_to_end(&mut bytes).unwrap();
    bytes
}

/// With a weight of 1 for each stack.
fn large_window(stacks: u32) -> Profile {
    let mut profile =
        Profile { metrics: vec![Metric::new("calls", "count")], start: Some(SystemTime::now()), ..Profile::default() };
    let owner = profile.owner(Owner::default());
    for stack in 0..stacks {
        let frames =
            [stack % 1000, stack].map(|number| profile.frame(Frame::new(format!("{number:0>240}"), Kind::Java)));
        profile.add(0, owner, &frames, 1, None);
    }
    profile
}

#[test]
fn a_server_with_pyroscope_s_limits_gets_all_of_a_40_mb_window_and_a_bad_window_holds_none_up() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let (mut room, mut last) = (2e6, Instant::now());
    let (url, taken) = serve_by(move |head, body| {
        room = (room + 4e6 * std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64()).min(2e6);
        match inflated(body).len() as f64 {
            _ if head.contains("name=bad") => 422,
            size if size > room => 429,
            size => {
                room -= size;
                200
            }
        }
    });
    std::fs::create_dir(scratch.path("spool")).unwrap();
    for (name, stacks) in [("bad", 1), ("large", 80_000)] {
        let mut file = format!("{{\"name\":\"{name}{{}}\",\"from\":1,\"until\":2}}\n").into_bytes();
        let start = file.len();
        stackweave::format::pprof::write(&large_window(stacks), None, &Default::default(), &mut file).unwrap();
        assert!(stacks == 1 || inflated(&file[start..]).len() > 40_000_000);
        scratch.write(&format!("spool/{name}.window"), file);
    }
    let mut run = scratch.start(&stackweave(&format!("record --push {url} --spool spool -- sleep 600")));
    run.wait_to_say("422");
    wait_for("the spool to empty", || {
        (scratch.path("spool").read_dir().unwrap().count() == 1 && taken.lock().unwrap().len() > 1).then_some(())
    });
    #[allow(deprecated)]
    let read = |(_, body): &(String, Vec<u8>)| {
        input::read_from(Box::new(&body[..]), "body", &Default::default()).unwrap().profile
    };
    let pieces: Vec<Profile> = taken.lock().unwrap().iter().map(read).collect();
    assert_eq!(pieces.iter().map(|piece| piece.total(0)).sum::<u64>(), 80_000);
    assert!(pieces.iter().all(|piece| piece.weights.len() <= 16_000));
    assert_eq!(pieces.iter().map(|piece| piece.start).collect::<HashSet<_>>().len(), pieces.len());
}

/// The fields of a protobuf message that have this number and a length.
fn fields(mut message: &[u8], number: u64) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let key = varint(&mut message);
        let length = match key & 7 {
            0 => {
                varint(&mut message);
                0
            }
            1 => 8,
            _ => varint(&mut message),
        };
        let (content, rest) = message.split_at(length as usize);
        found.extend((key == number << 3 | 2).then_some(content));
        message = rest;
    }
    found
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let (own, rest) = bytes.split_at(bytes.iter().position(|byte| *byte < 0x80).unwrap() + 1);
    *bytes = rest;
    own.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}

#[test]
fn otlp_has_the_same_totals_and_the_usual_attributes() {
    let (_machine, scratch, (url, taken)) = (shared(), Scratch::default(), serve(&[503, 200]));
    scratch.run(&record(&format!("otlp+{url}"), "--label service.version=7 -o a.folded", 0.2));
    let [(head, body)] = &taken.lock().unwrap()[..] else { panic!("not one request") };
    assert!(head.starts_with("POST /v1development/profiles ") && head.contains("application/x-protobuf"), "{head}");
    let body = inflated(body);
    let below = |path: &[u64]| {
        path.iter().fold(vec![&body[..]], |all, number| all.iter().flat_map(|own| fields(own, *number)).collect())
    };
    let nanos: u64 = below(&[1, 2, 2, 2, 4]).iter_mut().map(varint).sum();
    assert_eq!(nanos as f64 / 2e6, on_disk(&scratch));
    for key in ["service.name", "service.version", "host.name", "process.pid", "process.executable.name", "env"] {
        assert!(below(&[1, 1, 1, 1]).contains(&key.as_bytes()), "no {key}");
    }
    assert!(["", "shop::sixty", "thread.name"].iter().all(|text| below(&[2, 5]).contains(&text.as_bytes())));
}

/// Set `STACKWEAVE_COLLECTOR` to an OpenTelemetry Collector that has the `file` exporter, and pass `--ignored`.
#[test]
#[ignore = "it needs an OpenTelemetry Collector"]
fn a_real_collector_gives_the_same_totals_back() {
    let (scratch, program) = (Scratch::default(), std::env::var("STACKWEAVE_COLLECTOR").expect("STACKWEAVE_COLLECTOR"));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let configuration = serde_json::json!({
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
        "exporters": {"file": {"path": "received.json"}},
        "service": {"pipelines": {"profiles": {"receivers": ["otlp"], "exporters": ["file"]}}, "telemetry": {"metrics": {"level": "none"}}},
    });
    scratch.write("configuration", configuration.to_string());
    let mut collector =
        scratch.start(&words(&format!("{program} --feature-gates service.profilesSupport --config configuration")));
    collector.wait_to_say("Everything is ready");
    scratch.run(&record(&format!("otlp+http://{address}"), "--every 0.5 -o a-%n.folded", 1.2));
    collector.signal(nix::sys::signal::Signal::SIGINT);
    collector.wait();
    let received = scratch.read("received.json");
    let values = regex::Regex::new(r#""values":\["?(\d+)"#).unwrap();
    let nanos: f64 = values.captures_iter(&received).map(|found| found[1].parse::<f64>().unwrap()).sum();
    assert!(nanos > 0.0 && nanos / 2e6 == on_disk(&scratch) && received.contains("shop::sixty"), "{received:.3000}");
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
