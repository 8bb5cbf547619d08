//! Draws a random part of the unmounted threads, each with the number that it stands for.

use super::registry::Set;
use super::trace::FrozenStack;
use super::unmounted::Look;
use crate::core::model::Address;

/// A draw takes a run of buckets from each of so many parts of a set.
const STRATA: u64 = 32;
/// A set never shrinks, so after a burst of threads it has very many empty buckets. Up to so many are searched.
const MAX_SEARCHED: u64 = 1 << 20;
/// A table up to this size is searched even for a part of its threads, so that each draw gives about the same total.
const ALWAYS_SEARCHED: u64 = 4096;
const BUCKETS_FOR_A_THREAD: f64 = 256.0;
/// Each set gets at least so many, so that a small pool is seen beside a crowd.
const FEWEST_OF_A_SET: f64 = 2.0;
const MAX_NESTING: usize = 64;

pub struct Found {
    pub stack: FrozenStack,
    /// The threads that it stands for.
    pub weight: f64,
}

/// Buckets that hold about `wanted` members, and the chance of each to be among them. Runs of buckets are cheap to read.
/// They are spread over the set, since a virtual thread's hash is its id.
fn buckets(set: Set, wanted: f64) -> (Vec<u64>, f64) {
    let chance = (wanted / set.count as f64).min(wanted * BUCKETS_FOR_A_THREAD / set.buckets as f64).min(1.0);
    let (size, mut buckets) = ((set.buckets / STRATA).max(1), Vec::new());
    // The fraction of a bucket is carried from one part to the next, so that a small draw is not left to luck.
    let mut due = fastrand::f64();
    for start in (0..set.buckets).step_by(size as usize) {
        due = due.fract() + chance * size as f64;
        let (first, length) = (fastrand::u64(..size), (due as u64).min(size));
        buckets.extend((first..first + length).map(|index| start + index % size));
    }
    (buckets, chance)
}

/// About `wanted` members, and how many each stands for.
fn members(look: &mut Look<'_>, set: Set, wanted: f64) -> (Vec<Address>, f64) {
    let is_wanted_whole = set.count as f64 <= wanted && set.buckets <= MAX_SEARCHED;
    let (buckets, chance) = if is_wanted_whole || set.buckets <= ALWAYS_SEARCHED {
        let mut occupied = look.occupied(set);
        let chance = 1.0 / thin(&mut occupied, wanted);
        (occupied, chance)
    } else {
        buckets(set, wanted)
    };
    let mut members: Vec<Address> = buckets.into_iter().flat_map(|bucket| look.members(set, bucket)).collect();
    let surplus = thin(&mut members, 4.0 * wanted);
    (members, surplus / chance)
}

/// Keeps at most `wanted` at random, and tells how many each stands for.
fn thin<T>(all: &mut Vec<T>, wanted: f64) -> f64 {
    let (count, kept) = (all.len(), wanted.ceil() as usize);
    if count <= kept {
        return 1.0;
    }
    fastrand::shuffle(all);
    all.truncate(kept);
    count as f64 / kept as f64
}

/// The sets that hang from no virtual thread, each with how many it stands for.
fn first_sets(look: &mut Look<'_>, wanted: f64) -> Vec<(Set, f64)> {
    let mut sets = Vec::new();
    let mut owners = look.platform_threads();
    let weight = thin(&mut owners, 2.0 * wanted);
    for owner in owners {
        if let Some(owner) = look.object_of(owner) {
            sets.extend(look.scopes(owner).into_iter().map(|set| (set, weight)));
        }
    }
    if let Some(registered) = look.registered() {
        let (containers, weight) = members(look, registered, wanted);
        sets.extend(containers.into_iter().filter_map(|member| Some((look.threads_of_registered(member)?, weight))));
    }
    sets.extend(look.root_threads().map(|set| (set, 1.0)));
    sets
}

/// About `wanted` threads from each level of scopes within scopes.
pub fn draw(look: &mut Look<'_>, wanted: f64) -> Vec<Found> {
    let (mut sets, mut found) = (first_sets(look, wanted), Vec::new());
    for _ in 0..MAX_NESTING {
        sets.retain(|(set, _)| set.count > 0);
        // What a small set does not use goes to the larger ones, and the largest is always read.
        sets.sort_unstable_by_key(|(set, _)| set.count);
        let Some(largest) = sets.pop() else { break };
        let of_set = thin(&mut sets, wanted);
        sets.sort_unstable_by_key(|(set, _)| set.count);
        let mut level: Vec<_> = sets.drain(..).map(|(set, weight)| (set, weight * of_set)).collect();
        level.push(largest);
        let mut left = wanted;
        for (index, &(set, weight)) in level.iter().enumerate() {
            let share = (left / (level.len() - index) as f64).max(FEWEST_OF_A_SET);
            left -= share.min(set.count as f64);
            let (threads, of_thread) = members(look, set, share);
            let weight = weight * of_thread;
            for thread in threads {
                sets.extend(look.scopes_of_virtual(thread).into_iter().map(|set| (set, weight)));
                found.extend(look.stacks(&[thread]).into_iter().map(|stack| Found { stack, weight }));
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draw_weighs_right_though_all_members_lie_together() {
        fastrand::seed(1);
        for (size, count) in [(16, 5), (256, 150), (1 << 18, 100_000)] {
            let estimate = |_| {
                let (drawn, chance) = buckets(Set { table: 0, buckets: size, count }, 48.0);
                drawn.iter().filter(|bucket| **bucket < count).count() as f64 / chance
            };
            let mean = (0..200).map(estimate).sum::<f64>() / 200.0;
            assert!((mean / count as f64 - 1.0).abs() < 0.02, "{mean} for {count}");
        }
    }

    #[test]
    fn the_smallest_draw_from_a_crowd_never_misses_it() {
        fastrand::seed(1);
        for _ in 0..200 {
            let (drawn, _) = buckets(Set { table: 0, buckets: 1 << 18, count: 100_000 }, FEWEST_OF_A_SET);
            let members = drawn.iter().filter(|bucket| **bucket < 100_000).count();
            assert!((1..=3).contains(&members), "{members}");
        }
    }
}
