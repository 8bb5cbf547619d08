//! Where V8 keeps what the reader needs. The binary's `v8dbg_*` symbols tell most of it, and a table the rest.

pub const SYMBOL_PREFIX: &str = "v8dbg_";
pub const MAJOR_VERSION_SYMBOL: &str = "_ZN2v88internal7Version6major_E";

/// What no symbol tells.
#[derive(Clone, Copy, Debug)]
pub struct Unexported {
    /// The value in the low four bits of a function's scope's flags.
    pub function_scope: u64,
    /// The offset of those flags in a `ScopeInfo`. As a small integer they lie in the upper half of their word.
    pub scope_flags: u64,
    /// A function's bytecode in its `SharedFunctionInfo`.
    pub function_data: u64,
    /// Among a `ScopeInfo`'s fixed slots, where the position is. Otherwise it follows the names.
    pub position_slot: Option<u64>,
}

/// By V8's major version: 10 to 14 are those of Node 18 to 26. Within 12, which Node 22 and 23 have, the scopes changed.
fn unexported(major: i32, scope_names_slot: u64) -> Option<Unexported> {
    let old = Unexported { function_scope: 2, scope_flags: 12, function_data: 8, position_slot: None };
    match (major, scope_names_slot) {
        (10..=12, 3) => Some(old),
        (12, 5) => Some(Unexported { function_scope: 4, scope_flags: 8, position_slot: Some(3), ..old }),
        (13 | 14, 5) => Some(Unexported { function_scope: 4, scope_flags: 8, position_slot: Some(3), ..old }),
        _ => None,
    }
}

/// The value of the first of `names` that there is, without its prefix and without the type in which a field's name ends.
pub(crate) fn constant(symbols: &[(String, i32)], names: &str) -> Option<i32> {
    let is = |symbol: &str, name: &str| {
        let rest = symbol.strip_prefix(SYMBOL_PREFIX).and_then(|symbol| symbol.strip_prefix(name));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("__"))
    };
    names.split('|').find_map(|name| symbols.iter().find(|(symbol, _)| is(symbol, name))).map(|(_, value)| *value)
}

/// The same in all those versions.
pub mod fixed {
    pub const SCRIPT_LINE_OFFSET: u64 = 24;
    pub const SCRIPT_COLUMN_OFFSET: u64 = 32;
    pub const SCRIPT_ID: u64 = 64;
    pub const OUTER_CONTEXT: u64 = 24;
    pub const EXTERNAL_DATA: u64 = 24;
    /// The bit of a string's type that says that it has no such field.
    pub const UNCACHED_EXTERNAL: u16 = 1 << 4;
    /// From this many on, a scope's names are in one table.
    pub const MAX_INLINED_NAMES: u64 = 75;
    pub const CONS: u16 = 1;
    pub const EXTERNAL: u16 = 2;
    pub const SLICED: u16 = 3;
    pub const THIN: u16 = 5;
    pub const REPRESENTATION: u16 = 7;
    pub const ONE_BYTE: u16 = 8;
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub unexported: Unexported,
    pub frame_context: i64,
    pub frame_function: i64,
    pub frame_bytecode: i64,
    pub instance_type: u64,
    pub shared: u64,
    pub context: u64,
    pub name_or_scope: u64,
    pub script: u64,
    pub script_name: u64,
    pub script_source: u64,
    pub scope_locals_slot: u64,
    pub scope_names_slot: u64,
    pub string_length: u64,
    pub string_data: u64,
    pub first_part: u64,
    pub second_part: u64,
    pub first_nonstring_type: u16,
    pub first_function_type: u16,
    pub shared_type: u16,
    pub scope_type: u16,
    pub script_type: u16,
    pub bytecode_type: u16,
}

impl Layout {
    /// Five fields lie between a script's name and its id (script.tq).
    pub fn script_id(&self) -> u64 {
        self.script_name + 6 * 8
    }

    /// A function's number in its script, which is 0 for the script's own code (shared-function-info.tq).
    pub(crate) fn literal_id(&self) -> u64 {
        self.script + 20
    }

    /// Takes the symbols with their values. The error says what is wrong with this V8.
    pub fn new(major: Option<i32>, symbols: &[(String, i32)]) -> Result<Self, String> {
        let signed = |names: &str| {
            constant(symbols, names).map(i64::from).ok_or_else(|| format!("it lacks the symbol {SYMBOL_PREFIX}{names}"))
        };
        let get = |names| signed(names).map(|value| u64::from(value as u16));
        let kind = |names| signed(names).map(|value| value as u16);
        let major = major.ok_or("it does not tell its version")?;
        if get("class_Map__instance_type")? != 12 {
            return Err("it compresses its pointers".into());
        }
        Ok(Self {
            unexported: unexported(major, get("scopeinfo_idx_first_vars")?)
                .ok_or(format!("the layout of its V8, version {major}, is unknown"))?,
            frame_context: signed("off_fp_context")?,
            frame_function: signed("off_fp_function")?,
            frame_bytecode: signed("off_fp_bytecode_array")?,
            instance_type: get("class_Map__instance_type")?,
            shared: get("class_JSFunction__shared")?,
            context: get("class_JSFunction__context")?,
            name_or_scope: get("class_SharedFunctionInfo__name_or_scope_info")?,
            script: get("class_SharedFunctionInfo__script|class_SharedFunctionInfo__script_or_debug_info")?,
            script_name: get("class_Script__name")?,
            script_source: get("class_Script__source")?,
            scope_locals_slot: get("scopeinfo_idx_ncontextlocals")?,
            scope_names_slot: get("scopeinfo_idx_first_vars")?,
            string_length: get("class_String__length")?,
            string_data: get("class_SeqOneByteString__chars")?,
            first_part: get("class_ConsString__first")?,
            second_part: get("class_ConsString__second")?,
            first_nonstring_type: kind("FirstNonstringType")?,
            first_function_type: kind("FirstJSFunctionType|type_JSFunction")?,
            shared_type: kind("type_SharedFunctionInfo")?,
            scope_type: kind("type_ScopeInfo")?,
            script_type: kind("type_Script")?,
            bytecode_type: kind("type_BytecodeArray")?,
        })
    }
}
