//! The constants that we write: a profile's threads, stacks, methods and classes.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::CHECKPOINT;
use super::schema::{Encoder, Id};
use crate::core::profile::{Frame, FrameId, Kind, Owner, Profile, Tier};
use crate::core::runtime::spelling::{JavaMethod, java_internal_type};

/// async-profiler's converter knows them by their places.
const FRAME_TYPES: [&str; 6] = ["Interpreted", "JIT compiled", "Inlined", "Native", "C++", "Kernel"];
const STATES: [&str; 3] = ["STATE_DEFAULT", "STATE_RUNNABLE", "STATE_SLEEPING"];
/// The keys of threads with no id of their own start above any id of Linux's.
const FIRST_MADE_UP_THREAD: u64 = 1 << 23;

#[derive(Clone, Copy)]
pub enum State {
    /// Of a sample of the CPU.
    Default,
    Runnable,
    Sleeping,
}

/// IntelliJ would show a method twice if it had a type for baseline code too (async-profiler issue 1714).
fn frame_type(frame: &Frame) -> u64 {
    let name = match (frame.kind, frame.tier) {
        (Kind::Kernel, _) => "Kernel",
        (Kind::Native | Kind::Marker, _) => "Native",
        (_, Tier::Interpreted) => "Interpreted",
        (_, Tier::Inlined) => "Inlined",
        (_, Tier::Baseline | Tier::Optimised) => "JIT compiled",
    };
    FRAME_TYPES.iter().position(|own| *own == name).unwrap_or(0) as u64
}

/// Constants of one type whose fields are all numbers. A key is one more than the index, as 0 is null.
#[derive(Default)]
struct Pool(IndexSet<Vec<u64>, FxBuildHasher>);

impl Pool {
    fn key(&mut self, fields: Vec<u64>) -> u64 {
        self.0.insert_full(fields).0 as u64 + 1
    }
}

/// A pool as it stands in the file.
#[derive(Default)]
struct Encoded {
    count: u64,
    entries: Encoder,
}

impl Encoded {
    fn entry(&mut self, key: u64) -> &mut Encoder {
        self.count += 1;
        self.entries.number(key);
        &mut self.entries
    }

    fn of_texts<'a>(first_key: u64, texts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut pool = Self::default();
        for (text, key) in texts.into_iter().zip(first_key..) {
            pool.entry(key).text(text);
        }
        pool
    }

    fn of(pool: &Pool) -> Self {
        let mut encoded = Self::default();
        for (fields, key) in pool.0.iter().zip(1..) {
            encoded.entry(key).numbers(fields);
        }
        encoded
    }
}

#[derive(Default)]
pub struct Pools {
    symbols: IndexSet<String, FxBuildHasher>,
    packages: Pool,
    classes: Pool,
    methods: Pool,
    method_keys: FxHashMap<FrameId, u64>,
    stacks: Encoded,
    threads: Encoded,
    thread_keys: FxHashSet<u64>,
}

impl Pools {
    fn symbol(&mut self, text: &str) -> u64 {
        self.symbols.get_index_of(text).unwrap_or_else(|| self.symbols.insert_full(text.into()).0) as u64 + 1
    }

    fn class(&mut self, internal: &str) -> u64 {
        let package = internal.trim_start_matches('[').rsplit_once('/').map_or("", |(package, _)| package);
        let package =
            self.symbol(if internal.starts_with('[') { package.get(1..).unwrap_or_default() } else { package });
        let (loader, modifiers) = (0, 0);
        let fields = vec![loader, self.symbol(internal), self.packages.key(vec![package]), modifiers];
        self.classes.key(fields)
    }

    /// Of `byte[]` or `java.lang.String`.
    pub fn class_named(&mut self, name: &str) -> u64 {
        self.class(&java_internal_type(name))
    }

    /// A native function's class is its library. Mission Control would take `[vdso]` for an array's, and throw.
    fn method(&mut self, frame: &Frame) -> u64 {
        let library = frame.library.as_ref().filter(|_| matches!(frame.kind, Kind::Native | Kind::Kernel));
        let JavaMethod { class, name, descriptor } = JavaMethod::of(frame).unwrap_or_else(|| JavaMethod {
            class: library.map_or("", |library| library.name().trim_matches(['[', ']'])).into(),
            name: frame.name.clone(),
            descriptor: "()V".into(),
        });
        let (modifiers, is_hidden) = (0, 0);
        let fields = vec![self.class(&class), self.symbol(&name), self.symbol(&descriptor), modifiers, is_hidden];
        self.methods.key(fields)
    }

    /// `frames` are root first. A `[truncated]` stays a frame too, as not all readers show the flag.
    pub fn stack(&mut self, frames: &[FrameId], profile: &Profile) -> u64 {
        let is_truncated = frames.first().is_some_and(|root| profile.frames[*root as usize].name == Frame::TRUNCATED);
        let key = self.stacks.count + 1;
        self.stacks.entry(key).numbers(&[is_truncated.into(), frames.len() as u64]);
        for id in frames.iter().rev() {
            let frame = &profile.frames[*id as usize];
            let method = self.method_keys.get(id).copied().unwrap_or_else(|| self.method(frame));
            self.method_keys.insert(*id, method);
            let bytecode_index = 0;
            self.stacks.entries.numbers(&[method, frame.line.into(), bytecode_index, frame_type(frame)]);
        }
        key
    }

    /// Its key is its id where that is free, since async-profiler's converter shows the one as the other.
    pub fn thread(&mut self, owner: &Owner) -> u64 {
        let tid = u64::try_from(owner.tid).unwrap_or(0);
        let is_free = (1..FIRST_MADE_UP_THREAD).contains(&tid) && self.thread_keys.insert(tid);
        let key = if is_free { tid } else { FIRST_MADE_UP_THREAD + self.threads.count };
        let entry = self.threads.entry(key);
        entry.text(&owner.thread);
        entry.number(tid);
        entry.text(&owner.task().unwrap_or_else(|| owner.thread.clone()));
        entry.number(key);
        key
    }

    pub fn write_checkpoint(self, out: &mut Encoder) {
        let mut pools = vec![
            (Id::FrameType, Encoded::of_texts(0, FRAME_TYPES)),
            (Id::ThreadState, Encoded::of_texts(0, STATES)),
            (Id::Thread, self.threads),
            (Id::StackTrace, self.stacks),
            (Id::Method, Encoded::of(&self.methods)),
            (Id::Class, Encoded::of(&self.classes)),
            (Id::Package, Encoded::of(&self.packages)),
            (Id::Symbol, Encoded::of_texts(1, self.symbols.iter().map(String::as_str))),
        ];
        // The JDK's `ChunkParser` throws at an empty one.
        pools.retain(|(_, pool)| pool.count > 0);
        out.sized(CHECKPOINT, |event| {
            let (start, duration, link_to_earlier, is_flush) = (0, 0, 0, 1);
            event.numbers(&[start, duration, link_to_earlier, is_flush, pools.len() as u64]);
            for (kind, pool) in pools {
                event.numbers(&[kind as u64, pool.count]);
                event.0.extend(pool.entries.0);
            }
        });
    }
}
