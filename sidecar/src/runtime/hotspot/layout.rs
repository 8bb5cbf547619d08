//! Where HotSpot keeps what the walker reads. All that differs between JDKs stands here.

use super::frame::Conventions;
use super::structs::Structs;
use crate::core::model::Memory;

/// How a blob of code tells an address.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Pointer(u64),
    /// An `int` that counts from the blob's start.
    Offset(u64),
    /// A `u2` that counts from the start of the blob's code.
    InCode(u64),
    /// A pointer and an `int` that counts from it.
    Beyond(u64, u64),
    /// An `int` from the blob's start, and a `u2` that counts from there.
    Nested(u64, u64),
    Absent,
}

impl Place {
    pub fn read(self, memory: &dyn Memory, blob: u64, code: u64) -> Option<u64> {
        let from = |base: u64, field| Some(base.wrapping_add_signed(memory.int(blob, field)?.into()));
        match self {
            Self::Pointer(field) => memory.word(blob, field),
            Self::Offset(field) => from(blob, field),
            Self::InCode(field) => Some(code.wrapping_add(memory.short(blob, field)?.into())),
            Self::Beyond(base, field) => from(memory.word(blob, base)?, field),
            Self::Nested(outer, inner) => Some(from(blob, outer)?.wrapping_add(memory.short(blob, inner)?.into())),
            Self::Absent => Some(0),
        }
    }
}

/// Kinds of blob, and the names that the VM gives them when it generates them. One that it loads from an AOT cache, from
/// JDK 25 on, takes the name of its entry there, which for an adapter is its signature (`CodeBlob::restore`).
const USUAL_NAMES: [(&str, &str); 5] = [
    ("CodeBlobKind::Adapter", "I2C/C2I adapters"),
    ("CodeBlobKind::Deoptimization", "DeoptimizationBlob"),
    ("CodeBlobKind::Exception", "ExceptionBlob"),
    ("CodeBlobKind::Safepoint", "SafepointBlob"),
    ("CodeBlobKind::UncommonTrap", "UncommonTrapBlob"),
];

#[derive(Clone, Debug)]
pub struct Blobs {
    pub header_size: u64,
    pub used: u64,
    pub name: u64,
    kind: Option<u64>,
    /// By the value of each kind.
    usual_names: Vec<(u64, &'static str)>,
    pub size: u64,
    pub frame_size: u64,
    pub frame_complete: u64,
    pub code: Place,
    pub method: u64,
    pub compile_id: u64,
    pub level: u64,
    pub original_pc: u64,
    pub stubs: Place,
    pub verified_entry: Place,
    pub deopt_handlers: [Place; 2],
    pub pcs: Place,
    pub pcs_end: Place,
    pub scopes: Place,
    pub metadata: Place,
}

#[derive(Clone, Debug)]
pub struct Metadata {
    pub const_method: u64,
    pub constants: u64,
    pub const_size: u64,
    pub const_flags: u64,
    pub code_size: u64,
    pub name_index: u64,
    pub signature_index: u64,
    pub bytecodes: u64,
    pub holder: u64,
    pub pool_length: u64,
    pub pool_entries: u64,
    pub pool_tags: u64,
    pub class_name: u64,
    pub source_in_class: Option<u64>,
    pub source_in_pool: Option<u64>,
    pub symbol_length: u64,
    pub symbol_body: u64,
    /// From JDK 20 on, each byte of a compressed number is one higher.
    pub number_bias: u8,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub blobs: Blobs,
    pub metadata: Metadata,
    pub frame: Conventions,
    pub wrapper_anchor: u64,
    pub thread_anchor: u64,
    /// The sp, pc and fp in an anchor.
    pub anchor: [u64; 3],
    /// The name, the start and the end in a `StubCodeDesc`, which is not in VMStructs. Its first word is the next.
    pub stub_description: [u64; 3],
}

/// Names of what only the naming of threads and the flags need, as alternatives.
pub mod names {
    pub const THREAD_CLASS: &str = "SystemDictionary::_well_known_klasses[SystemDictionary::Thread_klass_knum]\
        |vmClasses::_klasses[static_cast<int>(vmClassID::Thread_klass_knum)]";
    pub const STRING_CLASS: &str = "SystemDictionary::_well_known_klasses[SystemDictionary::String_klass_knum]\
        |vmClasses::_klasses[static_cast<int>(vmClassID::String_klass_knum)]";
    pub const OOP_BASE: &str = "Universe::_narrow_oop._base|CompressedOops::_narrow_oop._base|CompressedOops::_base";
    pub const OOP_SHIFT: &str =
        "Universe::_narrow_oop._shift|CompressedOops::_narrow_oop._shift|CompressedOops::_shift";
    pub const OS_THREAD: &str = "JavaThread::_osthread|Thread::_osthread";
    pub const PLATFORM_THREAD: &str = "JavaThread::_threadObj";
    pub const VIRTUAL_THREAD: &str = "JavaThread::_vthread";
    /// Where it exists, a thread's object is behind a handle.
    pub const HANDLE: &str = "OopHandle::_obj";
    /// Where it exists, the colour of ZGC's pointers may lie in their low bits.
    pub const LOW_COLOURS: &str = "ZGlobalsForVMStructs::_ZPointerLoadShift";
    pub const FLAGS: &str = "Flag::flags|JVMFlag::flags";
    pub const FLAG_COUNT: &str = "Flag::numFlags|JVMFlag::numFlags";
    pub const FLAG_SIZE: &str = "Flag|JVMFlag";
    pub const FLAG_NAME: &str = "Flag::_name|JVMFlag::_name";
    pub const FLAG_BITS: &str = "Flag::_flags|JVMFlag::_flags";
    pub const FLAG_VALUE: &str = "Flag::_addr|JVMFlag::_addr";
}

/// The addresses of the `CodeHeap`s.
pub fn code_heaps(structs: &Structs, memory: &dyn Memory) -> Option<Vec<u64>> {
    if let Some(only) = structs.find("CodeCache::_heap") {
        return Some(vec![memory.u64(only)?]);
    }
    let array = memory.u64(structs.find("CodeCache::_heaps")?)?;
    let length = memory.int(array, structs.find("GenericGrowableArray::_len|GrowableArrayBase::_len")?)?;
    let data = memory.word(array, structs.find("GrowableArray<int>::_data")?)?;
    (0..length.clamp(0, 8) as u64).map(|index| memory.word(data, index * 8)).collect()
}

/// JDK 8 gives HotSpot's own version, 25, in the field that later holds the JDK's.
pub fn version(structs: &Structs, memory: &dyn Memory) -> Option<u32> {
    match structs.find("CodeCache::_heap") {
        Some(_) => Some(8),
        None => memory.i32(structs.find("Abstract_VM_Version::_vm_major_version")?)?.try_into().ok(),
    }
}

impl Blobs {
    fn new(structs: &Structs) -> Result<Self, String> {
        use Place::{Absent, Beyond, InCode, Nested, Offset, Pointer};
        let own = |field: &str| structs.get(&format!("nmethod::{field}|CompiledMethod::{field}|CodeBlob::{field}"));
        let either = |pointer, offset| own(pointer).map(Pointer).or_else(|_| own(offset).map(Offset));
        // JDK 23 moved the debug information out of the blob, and JDK 25 the metadata.
        let (pcs, pcs_end, scopes, metadata) = match own("_immutable_data") {
            Err(_) => {
                let scopes = either("_scopes_data_begin", "_scopes_data_offset")?;
                let (pcs, end) = (Offset(own("_scopes_pcs_offset")?), Offset(own("_dependencies_offset")?));
                (pcs, end, scopes, Offset(own("_metadata_offset")?))
            }
            Ok(data) => {
                let scopes = Beyond(data, own("_scopes_data_offset")?);
                let metadata = match own("_mutable_data") {
                    Ok(mutable) => Beyond(mutable, own("_relocation_size")?),
                    Err(_) => Nested(own("_data_offset")?, own("_metadata_offset")?),
                };
                (Beyond(data, own("_scopes_pcs_offset")?), scopes, scopes, metadata)
            }
        };
        let handler =
            |[pointer, offset, oldest]: [&'static str; 3]| either(pointer, offset).or_else(|_| own(oldest).map(Offset));
        let usual = handler(["_deopt_handler_begin", "_deopt_handler_offset", "_deoptimize_offset"]);
        let of_handles = handler(["_deopt_mh_handler_begin", "_deopt_mh_handler_offset", "_deoptimize_mh_offset"]);
        Ok(Self {
            header_size: structs.get("HeapBlock")?,
            used: structs.get("HeapBlock::Header::_used")?,
            name: own("_name")?,
            kind: own("_kind").ok(),
            usual_names: USUAL_NAMES.iter().filter_map(|(kind, name)| Some((structs.find(kind)?, *name))).collect(),
            size: own("_size")?,
            frame_size: own("_frame_size")?,
            frame_complete: own("_frame_complete_offset")?,
            code: either("_code_begin", "_code_offset")?,
            method: own("_method")?,
            compile_id: own("_compile_id")?,
            level: own("_comp_level")?,
            original_pc: own("_orig_pc_offset")?,
            stubs: Offset(own("_stub_offset")?),
            verified_entry: own("_verified_entry_point")
                .map(Pointer)
                .or_else(|_| own("_verified_entry_offset").map(InCode))?,
            deopt_handlers: [
                usual.or_else(|_| own("_deopt_handler_entry_offset").map(Offset))?,
                of_handles.unwrap_or(Absent),
            ],
            pcs,
            pcs_end,
            scopes,
            metadata,
        })
    }

    /// The name that goes with the kind of the blob at `start`, if one does.
    pub fn usual_name(&self, start: u64, memory: &dyn Memory) -> Option<&'static str> {
        let own = u64::from(memory.u8(start.wrapping_add(self.kind?))?);
        self.usual_names.iter().find(|(kind, _)| *kind == own).map(|(_, name)| *name)
    }
}

impl Layout {
    /// The error names what the VM lacks.
    pub fn new(structs: &Structs) -> Result<Self, String> {
        let is_jdk8 = structs.find("CodeCache::_heap").is_some();
        let metadata = Metadata {
            const_method: structs.get("Method::_constMethod")?,
            constants: structs.get("ConstMethod::_constants")?,
            const_size: structs.get("ConstMethod::_constMethod_size")?,
            const_flags: structs.get("ConstMethod::_flags|ConstMethod::_flags._flags")?,
            code_size: structs.get("ConstMethod::_code_size")?,
            name_index: structs.get("ConstMethod::_name_index")?,
            signature_index: structs.get("ConstMethod::_signature_index")?,
            bytecodes: structs.get("ConstMethod")?,
            holder: structs.get("ConstantPool::_pool_holder")?,
            pool_length: structs.get("ConstantPool::_length")?,
            pool_entries: structs.get("ConstantPool")?,
            pool_tags: structs.get("ConstantPool::_tags")?,
            class_name: structs.get("Klass::_name")?,
            source_in_class: structs.find("InstanceKlass::_source_file_name_index"),
            source_in_pool: structs.find("ConstantPool::_source_file_name_index"),
            symbol_length: structs.get("Symbol::_length")?,
            symbol_body: structs.get("Symbol::_body")?,
            number_bias: 0,
        };
        let [sp, pc, fp] = ["sp", "pc", "fp"].map(|part| structs.get(&format!("JavaFrameAnchor::_last_Java_{part}")));
        Ok(Self {
            blobs: Blobs::new(structs)?,
            metadata,
            frame: Conventions::of(structs.arch, 0),
            wrapper_anchor: structs.get("JavaCallWrapper::_anchor")?,
            thread_anchor: structs.get("JavaThread::_anchor")?,
            anchor: [sp?, pc?, fp?],
            stub_description: if is_jdk8 { [16, 32, 40] } else { [16, 24, 32] },
        })
    }

    /// Adds what only the version tells, which a VM sets a little after its tables.
    pub fn for_version(&self, version: u32) -> Self {
        let metadata = Metadata { number_bias: (version >= 20).into(), ..self.metadata.clone() };
        Self { metadata, frame: Conventions::of(self.frame.arch, version), ..self.clone() }
    }
}
