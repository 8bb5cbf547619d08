//! A thread's registers, as far as they are known. They stand in slots, to which `arch` gives names.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arch {
    #[default]
    X86_64,
    Aarch64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    values: [u64; 17],
    known: u32,
    pub(crate) arch: Arch,
}

impl Registers {
    /// Those of x86-64.
    pub fn all(values: [u64; 17]) -> Self {
        Self::of(Arch::X86_64, values)
    }

    pub(crate) fn of(arch: Arch, values: [u64; 17]) -> Self {
        Self { values, known: (1 << 17) - 1, arch }
    }

    pub(crate) fn unknown(arch: Arch) -> Self {
        Self { arch, ..Self::default() }
    }

    pub fn get(&self, register: u16) -> Option<u64> {
        let value = *self.values.get(usize::from(register))?;
        (self.known >> register & 1 == 1).then_some(value)
    }

    pub fn set(&mut self, register: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u32::from(value.is_some()) << register;
        }
    }

    pub fn only(&self, mask: u32) -> Self {
        Self { known: self.known & mask, ..*self }
    }
}
