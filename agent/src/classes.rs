//! Which class each method id belongs to.
//!
//! Asking the VM about the id of an unloaded method has crashed it. So an id is named only if this table knows
//! its class, and only while a reference keeps that class loaded.

use std::collections::BTreeMap;
use std::sync::Mutex;

use stackweave_jvmti::{Jni, Jvmti, Local, Method, Weak};
use stackweave_wire::control::{MethodName, Supplement};
use stackweave_wire::smap;

use crate::{handler, lock};

/// JDK 8 searches all of a class loader's ids for each new one, and holds up safepoints meanwhile (JDK-8062116).
const MAX_SLOW_IDS: usize = 20_000;
const MAX_NAME_CHARS: usize = 1024;
const MAX_LINES: usize = 4096;
/// So many fit in a message.
const MAX_INLINED_LINES: usize = 700;
const MAX_FILE_BYTES: usize = 100;

/// Ids are opaque, but those of one class tend to be evenly spaced, which keeps the table small.
struct Run {
    last: usize,
    stride: usize,
    class: Weak,
}

#[derive(Default)]
struct Table {
    /// By first id.
    runs: BTreeMap<usize, Run>,
    size_after_sweep: usize,
    methods: usize,
}

pub struct Classes {
    table: Mutex<Table>,
    /// Past so many methods, a VM whose stacks the sidecar can walk is asked for no more ids.
    limit: usize,
}

/// Covers sorted ids with `(first, last, stride)` runs that hold no other id.
fn runs(ids: &[usize]) -> impl Iterator<Item = (usize, usize, usize)> {
    let stride = if ids.windows(2).any(|pair| pair[1] - pair[0] == 1) { 1 } else { size_of::<usize>() };
    ids.chunk_by(move |a, b| b - a == stride).filter_map(move |run| Some((*run.first()?, *run.last()?, stride)))
}

/// A text in a constant pool follows its length.
fn source_map(pool: &[u8]) -> Option<String> {
    let start = pool.windows(smap::MAGIC.len()).position(|text| text == smap::MAGIC.as_bytes())?;
    let (before, text) = pool.split_at(start);
    Some(String::from_utf8_lossy(text.get(..u16::from_be_bytes(*before.last_chunk()?).into())?).into_owned())
}

impl Classes {
    /// `needs_all` is for events whose stacks only the agent can take.
    pub fn new(jvmti: Jvmti, needs_all: bool) -> Self {
        let is_slow = jvmti.major_version().is_ok_and(|version| version < 9);
        Self { table: Mutex::default(), limit: if is_slow && !needs_all { MAX_SLOW_IDS } else { usize::MAX } }
    }

    pub fn is_limited(&self) -> bool {
        self.limit < usize::MAX
    }

    pub fn add(&self, jvmti: Jvmti, jni: Jni<'_>, class: Local<'_>) {
        if self.is_limited() && handler::has_walker() && lock(&self.table).methods > self.limit {
            return handler::set_lacks_method_ids(true);
        }
        let Ok(methods) = jvmti.class_methods(class) else { return };
        let mut ids: Vec<usize> = methods.iter().map(|method| method.id()).collect();
        ids.sort_unstable();
        let new: Vec<(usize, Run)> = runs(&ids)
            .map_while(|(first, last, stride)| Some((first, Run { last, stride, class: jni.weak(class)? })))
            .collect();
        let replaced: Vec<Run> = {
            let mut table = lock(&self.table);
            table.methods += methods.len();
            new.into_iter().filter_map(|(first, run)| table.runs.insert(first, run)).collect()
        };
        for run in replaced {
            jni.release(run.class);
        }
        if jvmti.class_signature(class).is_ok_and(|name| name == "Ljdk/internal/vm/Continuation;") {
            let is_entry = |method: &&Method<'_>| jvmti.method_name(**method).is_ok_and(|(name, _)| name == "run");
            methods.iter().filter(is_entry).for_each(|method| handler::set_continuation_entry(method.id()));
        }
    }

    pub fn name(&self, jvmti: Jvmti, jni: Jni<'_>, id: usize) -> Option<(MethodName, Supplement)> {
        jni.in_frame(self, move |jni, classes| {
            let class = {
                let table = lock(&classes.table);
                let (first, run) = table.runs.range(..=id).next_back()?;
                (id <= run.last && (id - first).is_multiple_of(run.stride)).then(|| jni.upgrade(&run.class))??
            };
            // SAFETY: the run holds only ids that `class_methods` gave for this class.
            let method = unsafe { Method::of_class(id, class) };
            let cut = |text: String| text.chars().take(MAX_NAME_CHARS).collect();
            let mut lines = jvmti.line_numbers(method).unwrap_or_default();
            if lines.len() > MAX_LINES {
                lines.clear();
            }
            let (name, descriptor) = jvmti.method_name(method).ok()?;
            let file: String = cut(jvmti.source_file(class).unwrap_or_default());
            let pool = if file.ends_with(".kt") { jvmti.constant_pool(class) } else { None };
            let map = pool.as_deref().and_then(source_map).unwrap_or_default();
            let mut inlined = smap::inlined_lines(&map, &file, &lines);
            inlined.retain(|place| place.file.len() <= MAX_FILE_BYTES);
            inlined.truncate(MAX_INLINED_LINES);
            let name = MethodName { class: cut(jvmti.class_signature(class).ok()?), name: cut(name), file, lines };
            Some((name, Supplement::Method { id: id as u64, descriptor: cut(descriptor), inlined }))
        })
    }

    /// Forgets unloaded classes whenever the table has doubled.
    pub fn sweep(&self, jni: Jni<'_>) {
        let firsts: Vec<usize> = {
            let table = lock(&self.table);
            if table.runs.len() < 2 * table.size_after_sweep.max(4096) {
                return;
            }
            table.runs.keys().copied().collect()
        };
        // The lock is taken for one run at a time, because threads that load classes need it.
        for first in firsts {
            let mut table = lock(&self.table);
            if table.runs.get(&first).is_some_and(|run| !jni.is_alive(&run.class)) {
                table.runs.remove(&first).into_iter().for_each(|run| jni.release(run.class));
            }
            table.size_after_sweep = table.runs.len();
        }
    }

    pub fn clear(&self, jni: Jni<'_>) {
        let table = std::mem::take(&mut *lock(&self.table));
        table.runs.into_values().for_each(|run| jni.release(run.class));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn runs_hold_exactly_their_ids() {
        let runs = |ids: &[usize]| super::runs(ids).collect::<Vec<_>>();
        assert_eq!(runs(&[8, 16, 24, 64, 72, 200]), [(8, 24, 8), (64, 72, 8), (200, 200, 8)]);
        assert_eq!(runs(&[5, 6, 7, 15]), [(5, 7, 1), (15, 15, 1)]);
        assert_eq!(runs(&[]), []);
    }
}
