//! A map of what can be worked out again.

use std::borrow::Borrow;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Holds at most `LIMIT` entries, and is emptied when it is full. Unlike an eviction by age, that adds no write to a
/// hit, and a stack's walk is hundreds of hits.
pub struct Cache<K, V, const LIMIT: usize>(FxHashMap<K, V>);

impl<K, V, const LIMIT: usize> Default for Cache<K, V, LIMIT> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq, V, const LIMIT: usize> Cache<K, V, LIMIT> {
    /// The value of a key, unless it has been evicted.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.0.get(key)
    }

    /// Adds or replaces an entry, which may evict all the others.
    pub fn insert(&mut self, key: K, value: V) {
        self.make_room();
        self.0.insert(key, value);
    }

    /// The value of a key, which `make` gives if it is not there.
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        self.make_room();
        self.0.entry(key).or_insert_with(make)
    }

    /// Evicts one entry.
    pub fn remove(&mut self, key: &K) {
        self.0.remove(key);
    }

    /// Evicts all entries.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn make_room(&mut self) {
        if self.0.len() >= LIMIT {
            self.0.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_starts_over() {
        let mut cache = Cache::<u32, u32, 3>::default();
        for key in 0..4 {
            cache.insert(key, 10 * key);
        }
        assert_eq!([0, 2, 3].map(|key| cache.get(&key).copied()), [None, None, Some(30)]);
        assert_eq!(*cache.get_or_insert_with(3, || 0), 30);
    }
}
