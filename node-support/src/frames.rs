//! From a frame's slots to its function's name, script and line.
//!
//! The slots are from the sample's time, and the heap is read later. By then the collector may have moved the
//! function and put another in its place. So a function is believed only if it has the frame's bytecode or context,
//! or if it was copied with the slots.

use std::collections::BTreeMap;
use std::rc::Rc;

use stackweave_limits::Cache;

use crate::Function;
use crate::heap::{Heap, Read, integer, is_pointer};
use crate::layout::{Layout, fixed};
use crate::script::Script;

const MAX_NAME: usize = 1024;
const MAX_SOURCE: usize = 32 << 20;
const MAX_CACHED: usize = 1 << 16;
const MAX_SCRIPTS: usize = 4096;
const MAX_NESTED_BLOCKS: usize = 8;
/// Nanoseconds for which a pc stands for the function that was last seen with it.
const MEMORY: u64 = 3_000_000_000;
const MAX_GAP: u64 = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub context: u64,
    pub function: u64,
    /// Only interpreted and baseline frames have bytecode here.
    pub bytecode: u64,
    /// If it is in code that was compiled for one function.
    pub pc: Option<u64>,
}

pub enum Found {
    /// With whether the frame has bytecode.
    Function(Rc<Function>, bool),
    /// A function of the program that can no longer be told.
    Lost,
    /// One of V8's own, as far as one can tell.
    Other,
}

/// A script's address, id and source. An address alone is used again.
type ScriptKey = [u64; 3];

pub struct Reader {
    layout: Layout,
    /// By the address of the `SharedFunctionInfo`, its scope and its script.
    functions: Cache<(u64, u64, ScriptKey), Rc<Function>, MAX_CACHED>,
    /// The same by the addresses alone, for where the script can no longer be read.
    last_known: Cache<[u64; 4], Rc<Function>, MAX_CACHED>,
    scripts: Cache<ScriptKey, Rc<Script>, MAX_SCRIPTS>,
    /// By pc and by bytecode array. They name the frames whose closures have died young.
    recent: BTreeMap<u64, Sighting>,
    /// By the address of a function that it has given out, which is held so that no other gets it.
    origins: Cache<usize, Origin, MAX_CACHED>,
    /// The functions whose scopes have fitted the layout, and those whose have not.
    fits: u64,
    misfits: u64,
}

struct Origin {
    _function: Rc<Function>,
    script: Rc<Script>,
    script_id: u64,
    position: u32,
}

#[derive(Clone)]
struct Sighting {
    shared: u64,
    function: Rc<Function>,
    time: u64,
}

/// Whether this is a function's bytecode. It has it directly, or among the first fields of its baseline code. With
/// `--interpreted-frames-native-stack` an `InterpreterData` stands in the bytecode's place in either, and holds it.
fn runs(heap: Heap<'_>, shared: u64, bytecode: u64) -> bool {
    let fields = |object: u64| [8, 16].into_iter().filter_map(move |field| heap.field(object, field));
    let is_or_holds = |object: u64| object == bytecode || fields(object).any(|field| field == bytecode);
    let has = |data: u64| data == bytecode || fields(data).any(is_or_holds);
    heap.kind(bytecode) == Some(heap.layout.bytecode_type)
        && heap.field(shared, heap.layout.unexported.function_data).is_some_and(has)
}

fn text(heap: Heap<'_>, string: u64) -> Option<String> {
    heap.string(string, MAX_NAME).map(|units| String::from_utf16_lossy(&units))
}

/// A `ScopeInfo` has fixed slots, its locals' names, their properties, and then for a function its name, a number
/// and the name that was inferred for it. `None` unless all of that makes sense, which it does not in another layout.
fn name_and_position(heap: Heap<'_>, shared: u64, scope: u64, script: &Script) -> Option<(String, u32)> {
    let (layout, slot) = (heap.layout, |index: u64| heap.field(scope, 8 + 8 * index));
    if u64::from(heap.half(scope, layout.unexported.scope_flags)?) & 15 != layout.unexported.function_scope {
        return (heap.half(shared, layout.literal_id())? == 0).then(|| (String::new(), 0));
    }
    let locals = u64::try_from(integer(slot(layout.scope_locals_slot)?)?).ok()?;
    let own = layout.scope_names_slot + if locals < fixed::MAX_INLINED_NAMES { locals } else { 1 } + locals;
    let position_slot = layout.unexported.position_slot.unwrap_or(own + 3);
    let [start, end] = [position_slot, position_slot + 1].map(|index| u32::try_from(integer(slot(index)?)?).ok());
    let position = start.filter(|start| end.is_some_and(|end| *start <= end && end <= script.length))?;
    let name = |word: u64| if heap.is_string(word) { text(heap, word) } else { Some(String::new()) };
    let given = name(slot(own)?)?;
    integer(slot(own + 1)?)?;
    Some((if given.is_empty() { name(slot(own + 2)?)? } else { given }, position))
}

impl Reader {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            functions: Cache::default(),
            last_known: Cache::default(),
            scripts: Cache::default(),
            recent: BTreeMap::new(),
            origins: Cache::default(),
            fits: 0,
            misfits: 0,
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn find(&mut self, slots: Slots, time: u64, read: Read<'_>) -> Found {
        // Frames of other kinds have a small integer in place of a context.
        if !is_pointer(slots.context) || !is_pointer(slots.function) {
            return Found::Other;
        }
        let layout = self.layout.clone();
        let heap = Heap { read, layout: &layout };
        let has_bytecode = heap.kind(slots.bytecode) == Some(layout.bytecode_type);
        if self.recent.len() >= MAX_CACHED {
            self.recent.clear();
        }
        if let Some((shared, function)) =
            Self::shared(heap, slots).and_then(|shared| Some((shared, self.function(heap, shared)?)))
        {
            for key in slots.pc.into_iter().chain(has_bytecode.then_some(slots.bytecode)) {
                self.recent.insert(key, Sighting { shared, function: function.clone(), time });
            }
            return Found::Function(function, has_bytecode);
        }
        let by_bytecode =
            self.recent.get(&slots.bytecode).filter(|seen| has_bytecode && runs(heap, seen.shared, slots.bytecode));
        let seen = by_bytecode.or_else(|| self.seen_around(slots.pc?, time)).cloned();
        // The code of a function that has died since may be another's by now.
        match seen.and_then(|seen| self.function(heap, seen.shared).filter(|function| *function == seen.function)) {
            Some(function) => Found::Function(function, has_bytecode),
            None if has_bytecode => Found::Lost,
            None => Found::Other,
        }
    }

    /// As [`Self::find`], where `copied` has the starts of the frame's function and of its `SharedFunctionInfo`, and its
    /// script's id, from the sample's time. `None` if it has not, or if the frame may be a builtin's.
    pub fn find_copied(&mut self, slots: Slots, copied: Read<'_>, read: Read<'_>) -> Option<Found> {
        if !is_pointer(slots.context) {
            return Some(Found::Other);
        }
        let layout = self.layout.clone();
        let (then, now) = (Heap { read: copied, layout: &layout }, Heap { read, layout: &layout });
        let shared = then.field(slots.function, layout.shared)?;
        // A builtin has its number there.
        if slots.pc.is_none() && !is_pointer(then.field(shared, layout.unexported.function_data)?) {
            return Some(Found::Other);
        }
        // After a collection another function can have the same addresses, but no script gets another's id.
        let identity = |heap: Heap<'_>| {
            let script = heap.field(shared, layout.script)?;
            let id = if is_pointer(script) { heap.field(script, layout.script_id())? } else { 0 };
            Some([shared, heap.field(shared, layout.name_or_scope)?, script, id])
        };
        let (copied_identity, present_identity) = (identity(then)?, identity(now));
        let is_in_place = present_identity == Some(copied_identity);
        let has_bytecode = then.field(shared, layout.unexported.function_data) == Some(slots.bytecode)
            || is_in_place && runs(now, shared, slots.bytecode);
        let is_replaced = !is_in_place && now.field(shared, layout.script).is_some();
        if !has_bytecode && slots.pc.is_none() {
            return is_replaced.then_some(Found::Lost);
        }
        if is_in_place && let Some(function) = self.function(now, shared) {
            self.last_known.insert(copied_identity, function.clone());
            return Some(Found::Function(function, has_bytecode));
        }
        // A full collection has moved it since, or freed it, or the process has ended. `find` must not guess then: a dead
        // function can still point to the place where this one's bytecode has come to lie.
        Some(match self.last_known.get(&copied_identity) {
            Some(function) => Found::Function(function.clone(), has_bytecode),
            None if has_bytecode || !is_in_place => Found::Lost,
            None => Found::Other,
        })
    }

    /// A pc between two others of one function, close by, is that function's too.
    fn seen_around(&self, pc: u64, time: u64) -> Option<&Sighting> {
        let ((start, below), (end, above)) = (self.recent.range(..=pc).next_back()?, self.recent.range(pc..).next()?);
        (below.shared == above.shared && end - start <= MAX_GAP && time < below.time.min(above.time) + MEMORY)
            .then_some(below)
    }

    fn shared(heap: Heap<'_>, slots: Slots) -> Option<u64> {
        let layout = heap.layout;
        heap.kind(slots.function).filter(|kind| *kind >= layout.first_function_type)?;
        let shared = heap.field(slots.function, layout.shared)?;
        if runs(heap, shared, slots.bytecode) {
            return Some(shared);
        }
        // An interpreted frame has its function's bytecode. Compiled code may have let it be flushed.
        let own = slots.pc.and(heap.field(slots.function, layout.context))?;
        let contexts = std::iter::successors(Some(slots.context), |context| heap.field(*context, fixed::OUTER_CONTEXT));
        contexts
            .take(MAX_NESTED_BLOCKS)
            .any(|context| context == own || heap.moved(context) == Some(own))
            .then_some(shared)
    }

    pub(crate) fn function(&mut self, heap: Heap<'_>, shared: u64) -> Option<Rc<Function>> {
        let layout = heap.layout;
        heap.kind(shared).filter(|kind| *kind == layout.shared_type)?;
        let (scope, script) = (heap.field(shared, layout.name_or_scope)?, heap.field(shared, layout.script)?);
        let key = [script, heap.field(script, fixed::SCRIPT_ID)?, heap.field(script, layout.script_source)?];
        if let Some(function) = self.functions.get(&(shared, scope, key)).filter(|known| self.origin(known).is_some()) {
            return Some(function.clone());
        }
        (heap.kind(scope)? == layout.scope_type && heap.kind(script)? == layout.script_type).then_some(())?;
        let script = self.script(heap, key)?;
        let Some((name, position)) = name_and_position(heap, shared, scope, &script) else {
            self.misfits += 1;
            return None;
        };
        self.fits += 1;
        let (line, column) = script.place(position);
        let function = Rc::new(Function { name, file: script.name.clone(), line, column });
        self.functions.insert((shared, scope, key), function.clone());
        self.origins.insert(
            Rc::as_ptr(&function).addr(),
            Origin { _function: function.clone(), script, script_id: key[1], position },
        );
        Some(function)
    }

    fn origin(&self, function: &Rc<Function>) -> Option<&Origin> {
        self.origins.get(&Rc::as_ptr(function).addr())
    }

    pub(crate) fn script_of(&self, function: &Rc<Function>) -> Option<Rc<Script>> {
        Some(self.origin(function)?.script.clone())
    }

    /// For a function that this reader has given. A script that is made later has a greater one.
    pub fn script_id(&self, function: &Rc<Function>) -> Option<u64> {
        Some(self.origin(function)?.script_id)
    }

    /// Whether another function starts earlier on the line of one that this reader has given.
    pub fn follows_another(&self, function: &Rc<Function>) -> bool {
        self.origin(function).is_some_and(|origin| origin.script.follows_another(origin.position))
    }

    /// The text of such a function's script as V8 has it, if that ends in a source map. Each script gives it once.
    pub fn take_mapped_text(&self, function: &Rc<Function>) -> Option<String> {
        self.origin(function)?.script.take_mapped_text()
    }

    /// Whether most of the functions that it has met make no sense in its layout. None of those has been named.
    pub fn has_wrong_layout(&self) -> bool {
        self.misfits > self.fits
    }

    fn script(&mut self, heap: Heap<'_>, key @ [script, _, source]: ScriptKey) -> Option<Rc<Script>> {
        if let Some(known) = self.scripts.get(&key) {
            return Some(known.clone());
        }
        let name = heap.field(script, heap.layout.script_name)?;
        let name = if heap.is_string(name) { text(heap, name)? } else { String::new() };
        let source = heap.string(source, heap.length(source).filter(|length| *length <= MAX_SOURCE)?)?;
        let offset = |field| integer(heap.field(script, field)?);
        let origin = (offset(fixed::SCRIPT_LINE_OFFSET)?, offset(fixed::SCRIPT_COLUMN_OFFSET)?);
        let script = Rc::new(Script::new(name, &source, origin));
        self.scripts.insert(key, script.clone());
        Some(script)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Unexported;

    fn layout() -> Layout {
        Layout {
            unexported: Unexported { function_scope: 4, scope_flags: 8, function_data: 8, position_slot: Some(3) },
            frame_context: -8,
            frame_function: -16,
            frame_bytecode: -32,
            instance_type: 12,
            shared: 24,
            context: 32,
            name_or_scope: 16,
            script: 32,
            script_name: 16,
            script_source: 8,
            scope_locals_slot: 2,
            scope_names_slot: 5,
            string_length: 12,
            string_data: 16,
            first_part: 16,
            second_part: 24,
            first_nonstring_type: 128,
            first_function_type: 2000,
            shared_type: 200,
            scope_type: 201,
            script_type: 202,
            bytecode_type: 203,
        }
    }

    #[test]
    fn a_copied_function_that_is_partly_overwritten_is_lost_and_not_left_to_a_guess() {
        let (layout, mut memory) = (layout(), [0u8; 0x700]);
        let [function, shared, bytecode, scope, script, context] = [0x101, 0x201, 0x301, 0x401, 0x501, 0x601];
        for (object, field, word) in [
            (function, layout.shared, shared),
            (shared, layout.unexported.function_data, bytecode),
            (shared, layout.name_or_scope, scope),
            (shared, layout.script, script),
            (script, layout.script_id(), 7 << 32),
        ] {
            memory[(object - 1 + field) as usize..][..8].copy_from_slice(&u64::to_le_bytes(word));
        }
        let read = |address: u64, bytes: &mut [u8]| {
            bytes.copy_from_slice(memory.get(address as usize..)?.get(..bytes.len())?);
            Some(())
        };
        for pc in [None, Some(0x9000)] {
            let found =
                Reader::new(layout.clone()).find_copied(Slots { context, function, bytecode, pc }, &read, &read);
            assert!(matches!(found, Some(Found::Lost)));
        }
    }
}
