//! Where V8 keeps its code, and the tables that lead from there to the source.

use crate::layout::constant;
use crate::positions::Distances;
use crate::safepoints::Format;

/// The symbol of the table of the bytecodes' sizes, without which baseline code has no lines.
pub const BYTECODE_SIZES_SYMBOL: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";

/// Where the code's own fields lie.
#[derive(Clone, Copy)]
pub enum Header {
    /// In V8 10 they stand before the instructions.
    Code,
    /// Later a short header stands there, and points to them. They point back by this field.
    Stream { start: u64 },
}

/// Where V8 keeps what [`Codes`](crate::code::Codes) reads.
#[derive(Clone)]
pub struct CodeLayout {
    pub(crate) header: Header,
    pub(crate) header_size: u64,
    pub(crate) header_type: u16,
    /// Baseline code has its bytecode in the first, and the lengths of that one's code in the second.
    pub(crate) deoptimisation: u64,
    pub(crate) positions: u64,
    pub(crate) flags: u64,
    pub(crate) size: u64,
    pub(crate) baseline_kind: u32,
    pub(crate) regexp_kind: u32,
    /// Maglev's, in the versions whose [calls are read](crate::maglev).
    pub(crate) maglev_kind: Option<u32>,
    pub(crate) turbofan_safepoints: Format,
    /// Indices in the deoptimisation data.
    pub(crate) literals: u64,
    pub(crate) shared: u64,
    pub(crate) inlined: u64,
    pub(crate) exits: u64,
    pub(crate) wrapper_type: Option<u16>,
    pub(crate) bytecode_positions: u64,
    pub(crate) bytecode_data: u64,
    pub(crate) bytecode_sizes: Vec<u8>,
    pub(crate) distances: Distances,
    /// What a frame of WebAssembly has in place of a context.
    pub(crate) wasm_markers: Vec<u64>,
    /// The offset of an interpreted frame's slot that tells its bytecode's offset.
    pub frame_position: i64,
}

impl CodeLayout {
    /// Takes the `v8dbg_*` symbols with their values. What they leave out is from code.h and deoptimization-data.h.
    pub fn new(major: i32, symbols: &[(String, i32)], bytecode_sizes: Vec<u8>) -> Option<Self> {
        let get = |names| constant(symbols, names).map(|value| u64::from(value as u16));
        let (deoptimisation, bytecode_positions) = if major < 12 { (16, 32) } else { (8, 24) };
        let (header, header_size, header_type) = match major {
            10 => (Header::Code, get("class_Code__instruction_start")?, get("type_Code")?),
            _ => (
                Header::Stream { start: 40 },
                get("class_InstructionStream__instruction_start")?,
                get("type_InstructionStream")?,
            ),
        };
        let baseline_kind = get("CodeKindBaseline")? as u32;
        let inlined = get("DeoptimizationDataInliningPositionsIndex").unwrap_or(7);
        let is_wasm = |(name, _): &&(String, i32)| name.starts_with("v8dbg_frametype_") && name.contains("Wasm");
        Some(Self {
            header,
            header_size,
            header_type: header_type as u16,
            deoptimisation,
            positions: deoptimisation + 8,
            flags: get("class_Code__flags").unwrap_or(48),
            size: get("class_Code__instruction_size").unwrap_or(56),
            baseline_kind,
            // The kinds of WebAssembly lie between, and one of them went with V8 12.
            regexp_kind: baseline_kind.checked_sub(if major < 12 { 8 } else { 7 })?,
            maglev_kind: matches!(major, 13 | 14).then_some(baseline_kind + 1),
            turbofan_safepoints: if major < 13 { Format::TURBOFAN_BEFORE_13 } else { Format::TURBOFAN },
            literals: get("DeoptimizationDataLiteralArrayIndex").unwrap_or(2),
            shared: inlined.checked_sub(1)?,
            inlined,
            exits: inlined + 1,
            wrapper_type: get("type_SharedFunctionInfoWrapper").map(|kind| kind as u16),
            bytecode_positions,
            bytecode_data: get("class_BytecodeArray__data")?,
            bytecode_sizes,
            distances: if major < 14 { Distances::Signed } else { Distances::Shifted },
            wasm_markers: symbols.iter().filter(is_wasm).map(|(_, kind)| (*kind as u64) << 1).collect(),
            frame_position: constant(symbols, "off_fp_bytecode_offset")?.into(),
        })
    }

    /// Whether a frame with this word in place of a context is one of WebAssembly's.
    pub fn is_wasm(&self, context: u64) -> bool {
        self.wasm_markers.contains(&context)
    }
}
