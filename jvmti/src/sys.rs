//! The numbers and layouts of `jvmti.h` and `jvmticmlr.h`. `tests/header.rs` checks them against a JDK's.

use std::ffi::{c_char, c_void};

use jni::sys::{jint, jlong, jobject};

/// `JVMTI_VERSION_1_2`, which every JDK from 7 on serves, later functions included.
pub const VERSION: jint = 0x3001_0200;

/// A `jvmtiEnv`: a pointer to the function table.
pub type Env = *const *const c_void;

macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $number:literal as $c_name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant = $number,)* }

        impl $name {
            /// Every value with its name in the header.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $c_name),)*];
        }
    };
}

numbered! {
    /// A function's position in the table, counted from 1 as the specification does.
    Function {
        SetEventNotificationMode = 2 as "SetEventNotificationMode",
        GetThreadInfo = 9 as "GetThreadInfo",
        GetCurrentThread = 18 as "GetCurrentThread",
        Deallocate = 47 as "Deallocate",
        GetClassSignature = 48 as "GetClassSignature",
        GetSourceFileName = 50 as "GetSourceFileName",
        GetClassMethods = 52 as "GetClassMethods",
        GetMethodName = 64 as "GetMethodName",
        GetMethodDeclaringClass = 65 as "GetMethodDeclaringClass",
        GetLineNumberTable = 70 as "GetLineNumberTable",
        GetLoadedClasses = 78 as "GetLoadedClasses",
        GetVersionNumber = 88 as "GetVersionNumber",
        GetThreadLocalStorage = 102 as "GetThreadLocalStorage",
        SetThreadLocalStorage = 103 as "SetThreadLocalStorage",
        GetStackTrace = 104 as "GetStackTrace",
        ForceGarbageCollection = 108 as "ForceGarbageCollection",
        SetEventCallbacks = 122 as "SetEventCallbacks",
        GenerateEvents = 123 as "GenerateEvents",
        AddCapabilities = 142 as "AddCapabilities",
        RelinquishCapabilities = 143 as "RelinquishCapabilities",
        SetHeapSamplingInterval = 156 as "SetHeapSamplingInterval",
    }
}

numbered! {
    /// An event's number. Its callback stands at `number - FIRST_EVENT` in `jvmtiEventCallbacks`.
    Event {
        VmInit = 50 as "VM_INIT",
        VmDeath = 51 as "VM_DEATH",
        ThreadStart = 52 as "THREAD_START",
        ClassLoad = 55 as "CLASS_LOAD",
        ClassPrepare = 56 as "CLASS_PREPARE",
        CompiledMethodLoad = 68 as "COMPILED_METHOD_LOAD",
        CompiledMethodUnload = 69 as "COMPILED_METHOD_UNLOAD",
        DynamicCodeGenerated = 70 as "DYNAMIC_CODE_GENERATED",
        MonitorContendedEnter = 75 as "MONITOR_CONTENDED_ENTER",
        MonitorContendedEntered = 76 as "MONITOR_CONTENDED_ENTERED",
        GarbageCollectionFinish = 82 as "GARBAGE_COLLECTION_FINISH",
        SampledObjectAlloc = 86 as "SAMPLED_OBJECT_ALLOC",
    }
}

pub const FIRST_EVENT: usize = Event::VmInit as usize;

numbered! {
    /// A capability's bit in `jvmtiCapabilities`.
    Capability {
        SourceFileName = 11 as "can_get_source_file_name",
        LineNumbers = 12 as "can_get_line_numbers",
        CompiledMethodLoadEvents = 27 as "can_generate_compiled_method_load_events",
        MonitorEvents = 28 as "can_generate_monitor_events",
        GarbageCollectionEvents = 31 as "can_generate_garbage_collection_events",
        SampledObjectAllocEvents = 43 as "can_generate_sampled_object_alloc_events",
    }
}

/// `GetConstantPool` and `can_get_constant_pool`, as [`Function`] and [`Capability`] would number them.
pub const GET_CONSTANT_POOL: usize = 146;
pub const CAN_GET_CONSTANT_POOL: u32 = 35;

#[repr(C)]
pub struct ThreadInfo {
    pub name: *mut c_char,
    pub priority: jint,
    pub is_daemon: u8,
    pub thread_group: jobject,
    pub context_class_loader: jobject,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct LineNumberEntry {
    pub start_location: jlong,
    pub line_number: jint,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct FrameInfo {
    pub method: usize,
    pub location: jlong,
}

pub const INLINE_INFO: jint = 2;

#[repr(C)]
pub struct RecordHeader {
    pub kind: jint,
    pub majorinfoversion: jint,
    pub minorinfoversion: jint,
    pub next: *const RecordHeader,
}

#[repr(C)]
pub struct InlineRecord {
    pub header: RecordHeader,
    pub numpcs: jint,
    pub pcinfo: *const PcStackInfo,
}

#[repr(C)]
pub struct PcStackInfo {
    pub pc: usize,
    pub numstackframes: jint,
    pub methods: *const usize,
    pub bcis: *const jint,
}
