//! Where the fields of a virtual thread, its continuation and its chunks lie.

use crate::core::model::{Address, Memory, Task};
use crate::core::runtime::hotspot::heap::{Objects, View};
use crate::core::runtime::hotspot::layout::names;
use crate::core::runtime::hotspot::threads::{Roots, Threads};

#[derive(Clone, Copy)]
pub struct ThreadFields {
    /// `VirtualThread`, and the size of one.
    pub class: Address,
    pub size: u64,
    pub id: u64,
    pub state: u64,
    pub continuation: u64,
    /// The continuation that a carrier runs.
    pub mounted: u64,
    /// The newest `StackableScope` that a thread has opened.
    pub scopes: u64,
}

#[derive(Clone, Copy)]
pub struct ContinuationFields {
    pub size: u64,
    pub tail: u64,
    pub is_mounted: u64,
    pub is_done: u64,
}

/// Where a chunk's oldest frame ends.
#[derive(Clone, Copy)]
pub enum Bottom {
    At(u64),
    /// Early updates of JDK 21 tell the words between that and the end.
    BelowArguments(u64),
}

/// The numbers in these fields count words from the start of `frames`.
#[derive(Clone, Copy)]
pub struct ChunkFields {
    pub class: Address,
    pub parent: u64,
    pub continuation: u64,
    pub size: u64,
    pub sp: u64,
    pub bottom: Bottom,
    pub frames: u64,
}

#[derive(Clone, Copy)]
pub struct VirtualLayout {
    pub objects: Objects,
    pub roots: Roots,
    pub thread: ThreadFields,
    pub continuation: ContinuationFields,
    pub chunk: ChunkFields,
    pub string_size: u64,
    /// The address of the state of the class `VirtualThread`, and what that is once there has been such a thread.
    pub class_state: Address,
    pub initialised: u8,
}

impl VirtualLayout {
    /// `None` while the VM is starting, and if its layout is unknown.
    pub fn read(threads: &Threads, memory: &dyn Memory) -> Option<Self> {
        let (roots, classes) = (threads.roots(memory)?, threads.classes(memory));
        let platform_thread = classes.exported(names::THREAD_CLASS)?;
        let [thread, continuation, chunk] =
            ["java/lang/VirtualThread", "jdk/internal/vm/Continuation", "jdk/internal/vm/StackChunk"]
                .map(|name| classes.well_known(name));
        let (thread, continuation, chunk) = (thread?, continuation?, chunk?);
        let bottom = classes.field(chunk, "bottom").map(Bottom::At);
        Some(Self {
            objects: Objects::read(classes)?,
            roots,
            thread: ThreadFields {
                class: thread,
                size: classes.instance_size(thread)?,
                id: classes.field(thread, "tid")?,
                state: classes.field(thread, "state")?,
                continuation: classes.field(thread, "cont")?,
                mounted: classes.field(platform_thread, "cont")?,
                scopes: classes.field(thread, "headStackableScopes")?,
            },
            continuation: ContinuationFields {
                size: classes.instance_size(continuation)?,
                tail: classes.field(continuation, "tail")?,
                is_mounted: classes.field(continuation, "mounted")?,
                is_done: classes.field(continuation, "done")?,
            },
            chunk: ChunkFields {
                class: chunk,
                parent: classes.field(chunk, "parent")?,
                continuation: classes.field(chunk, "cont")?,
                size: classes.field(chunk, "size")?,
                sp: classes.field(chunk, "sp")?,
                bottom: bottom.or_else(|| classes.field(chunk, "argsize").map(Bottom::BelowArguments))?,
                // `InstanceStackChunkKlass::init_offset_of_stack`
                frames: classes.instance_size(chunk)?,
            },
            string_size: classes.instance_size(classes.exported(names::STRING_CLASS)?)?,
            class_state: classes.state(thread)?,
            initialised: memory.u8(classes.state(platform_thread)?)?,
        })
    }

    pub fn has_had_threads(&self, memory: &dyn Memory) -> bool {
        memory.u8(self.class_state) == Some(self.initialised)
    }

    pub fn is_thread(&self, object: Address, view: View<'_>) -> bool {
        view.class(object) == Some(self.thread.class)
    }

    /// Who a `VirtualThread` is.
    pub fn task(&self, thread: Address, view: View<'_>) -> Option<Task> {
        let name = view.string(thread, self.objects.heap.thread_name).unwrap_or_default();
        Some(Task { id: view.memory.word(thread, self.thread.id)?, name })
    }
}
