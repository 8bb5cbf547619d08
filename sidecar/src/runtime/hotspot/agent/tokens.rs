//! The agent's samples that count only later: a wait for a monitor when it ends, and an object if it is still alive.

use rustc_hash::FxHashMap;
use stackweave_wire::record::{self, Header, Record};

use crate::core::model::{Timestamp, Token, nanos};
use crate::core::source::{Event, Timed};

/// Several times what the agent watches. It is reached only if the agent has stopped releasing them.
const MAX_TOKENS: usize = 1 << 20;

enum Pending {
    Wait { counted_until: Timestamp },
    Object { weight: u64 },
}

/// By the agent's number.
#[derive(Default)]
pub struct Tokens(FxHashMap<u64, (Token, Pending)>);

impl Tokens {
    /// `None` if there are too many. The sample is then lost: without a token it would count at once.
    pub fn hold(&mut self, header: &Header, weight: u64, time: Timestamp) -> Option<Token> {
        if self.0.len() >= MAX_TOKENS || self.0.contains_key(&header.token) {
            return None;
        }
        let pending = if header.kind == record::MONITOR {
            Pending::Wait { counted_until: time }
        } else {
            Pending::Object { weight }
        };
        Some(self.0.entry(header.token).or_insert((Token::fresh(), pending)).0)
    }

    /// Takes a record that settles or releases tokens.
    pub fn close(&mut self, record: &Record<'_>, time: Timestamp, out: &mut Vec<Timed>) {
        for number in record.bytes.as_chunks().0 {
            let Some((token, pending)) = self.0.remove(&u64::from_ne_bytes(*number)) else { continue };
            if record.header.kind == record::SETTLED {
                let weight = match pending {
                    Pending::Wait { counted_until } => nanos(time - counted_until),
                    Pending::Object { weight } => weight.saturating_mul(record.header.weight).min(1 << 48),
                };
                out.push(Event::Settle { token, weight }.at(time));
            }
            out.push(Event::Release(token).at(time));
        }
    }

    /// Counts the waits that are still going on, up to `time`.
    pub fn count_waits(&mut self, time: Timestamp, out: &mut Vec<Timed>) {
        for (token, pending) in self.0.values_mut() {
            if let Pending::Wait { counted_until } = pending {
                out.push(Event::Settle { token: *token, weight: nanos(time - *counted_until) }.at(time));
                *counted_until = time.max(*counted_until);
            }
        }
    }

    pub fn release_all(&mut self, out: &mut Vec<Timed>) {
        out.extend(self.0.drain().map(|(_, (token, _))| Event::Release(token).now()));
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    #[test]
    fn a_dead_object_weighs_nothing_and_makes_room_for_another() {
        let header = |kind, token, weight| Header { kind, token, weight, ..Header::new_zeroed() };
        let (mut tokens, mut out) = (Tokens::default(), Vec::new());
        let held = (1..)
            .take_while(|token| tokens.hold(&header(record::ALLOCATION, *token, 0), 100, Timestamp::BOOT).is_some());
        assert_eq!(held.count(), MAX_TOKENS);
        for (kind, token) in [(record::RELEASED, 1u64), (record::SETTLED, 2)] {
            let payload = [header(kind, 0, 4).as_bytes(), token.as_bytes()].concat();
            tokens.close(&Record::parse(&payload).unwrap(), Timestamp::BOOT, &mut out);
        }
        let events: Vec<_> = out.iter().map(|timed| &timed.event).collect();
        assert!(matches!(events[..], [Event::Release(_), Event::Settle { weight: 400, .. }, Event::Release(_)]));
        assert!(tokens.hold(&header(record::ALLOCATION, 1, 0), 100, Timestamp::BOOT).is_some());
    }
}
