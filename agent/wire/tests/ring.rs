use std::collections::VecDeque;
use std::os::unix::fs::FileExt;

use memmap2::MmapRaw;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stackweave_wire::beacon::Beacon;
use stackweave_wire::record::Record;
use stackweave_wire::ring::{HEADER, Reader, Ring};

fn ring(capacity: usize) -> (Ring, Reader, std::fs::File) {
    let file = tempfile::tempfile().unwrap();
    file.set_len((HEADER + capacity) as u64).unwrap();
    let end = || Ring::new(MmapRaw::map_raw(&file).unwrap()).unwrap();
    (end(), Reader::new(end()), file)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn acts_like_a_bounded_queue(steps in prop::collection::vec(prop::option::of(0..2500usize), 0..200)) {
        let (writer, mut reader, _file) = ring(4096);
        let (mut model, mut dropped, mut payload) = (VecDeque::new(), 0, Vec::new());
        for (index, step) in steps.into_iter().enumerate() {
            if let Some(length) = step {
                let entry: Vec<u8> = (0..length).map(|i| (i + index) as u8).collect();
                let (front, back) = entry.split_at(length / 3);
                if writer.push([front, back]) { model.push_back(entry) } else { dropped += 1 }
            } else {
                let got = reader.pop(&mut payload).unwrap().then(|| payload.clone());
                prop_assert_eq!(got, model.pop_front());
            }
        }
        prop_assert_eq!(reader.dropped(), dropped);
    }

    #[test]
    fn overwritten_memory_gives_only_bounded_entries(damage in prop::collection::vec((0..600u64, any::<u64>()), 1..40)) {
        let (writer, mut reader, file) = ring(4096);
        while writer.push([&[7; 200]]) {}
        for (word, value) in damage {
            file.write_all_at(&(value >> (value % 64)).to_ne_bytes(), 3392 + word * 8).unwrap();
        }
        let mut payload = Vec::new();
        while reader.pop(&mut payload) == Ok(true) {
            prop_assert!(payload.len() <= 2048);
            prop_assert!(Record::parse(&payload).is_none_or(|record| record.bytes.len() < payload.len()));
        }
    }
}

#[test]
fn concurrent_writers_lose_only_what_they_count() {
    const EACH: u64 = 50_000;
    let (writer, mut reader, _file) = ring(1 << 16);
    let (mut next, mut seen, mut payload) = ([0u64; 4], 0, Vec::new());
    std::thread::scope(|scope| {
        for id in 0..4u8 {
            let writer = &writer;
            scope.spawn(move || (0..EACH).for_each(|n| _ = writer.push([&n.to_ne_bytes(), &[id; 37]])));
        }
        while seen + reader.dropped() < 4 * EACH {
            if reader.pop(&mut payload).unwrap() {
                let (n, id) = (u64::from_ne_bytes(payload[..8].try_into().unwrap()), payload[8]);
                assert_eq!(payload[8..], [id; 37]);
                assert!(n >= next[id as usize]);
                next[id as usize] = n + 1;
                seen += 1;
            }
        }
    });
    assert_eq!(seen + reader.dropped(), 4 * EACH);
}

#[test]
fn a_beacon_reads_back_from_a_mapping() {
    let beacon = Beacon { version: 17, socket: u64::MAX, secret: 5 };
    assert_eq!(Beacon::parse(&format!("/memfd:{beacon} (deleted)")), Some(beacon));
    assert_eq!(Beacon::parse("/memfd:doublemapper (deleted)"), None);
}
