//! Records that must not be lost: without its end a wait would last for ever, and an object would be held for ever.
//! What finds no room in the ring waits here. There is at most one token for each sample that the ring has taken.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use stackweave_wire::record::Header;
use stackweave_wire::ring::Ring;
use zerocopy::IntoBytes;

use crate::lock;

const TOKENS_IN_A_RECORD: usize = 1024;

pub struct Outbox {
    ring: Arc<Ring>,
    unsent: Mutex<VecDeque<(Header, Vec<u64>)>>,
}

impl Outbox {
    pub fn new(ring: Arc<Ring>) -> Self {
        Self { ring, unsent: Mutex::default() }
    }

    pub fn send(&self, header: Header, tokens: &[u64]) {
        for tokens in tokens.chunks(TOKENS_IN_A_RECORD) {
            if !self.ring.offer([header.as_bytes(), tokens.as_bytes()]) {
                let mut unsent = lock(&self.unsent);
                unsent.push_back((header, tokens.to_vec()));
                self.ring.set_has_unsent(true);
            }
        }
    }

    /// Sends what there is room for by now, and tells whether that was all.
    pub fn flush(&self) -> bool {
        let mut unsent = lock(&self.unsent);
        while let Some((header, tokens)) = unsent.front() {
            if !self.ring.offer([header.as_bytes(), tokens.as_bytes()]) {
                return false;
            }
            unsent.pop_front();
        }
        self.ring.set_has_unsent(false);
        true
    }
}

#[cfg(test)]
mod tests {
    use stackweave_wire::record::{Record, SETTLED};
    use stackweave_wire::ring::{HEADER, Reader};

    use super::*;

    #[test]
    fn an_end_that_finds_the_ring_full_arrives_later_with_its_own_time() {
        let file = stackweave_wire::memfd::create("ring").unwrap();
        file.set_len(HEADER as u64 + 4096).unwrap();
        let map = || Ring::new(memmap2::MmapRaw::map_raw(&file).unwrap()).unwrap();
        let (outbox, mut reader) = (Outbox::new(Arc::new(map())), Reader::new(map()));
        for token in 0..100 {
            outbox.send(Header { time: token, ..crate::handler::header(SETTLED) }, &[token]);
        }
        assert!(reader.has_unsent() && !outbox.flush());

        let (mut payload, mut times) = (Vec::new(), Vec::new());
        while reader.pop(&mut payload).unwrap() {
            times.push(Record::parse(&payload).unwrap().header.time);
            outbox.flush();
        }
        assert_eq!(times, (0..100).collect::<Vec<_>>());
        assert!(!reader.has_unsent() && reader.dropped() == 0);
    }
}
