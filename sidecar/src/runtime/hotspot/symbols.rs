//! The VM's variables that only its symbol table tells of. A stripped VM does without them.

use crate::core::model::Address;
use crate::core::symbol::Elf;

#[derive(Clone, Copy)]
pub struct Symbols {
    /// The head of the list of stubs.
    pub stub_list: Option<Address>,
    pub gc_epoch: Option<Address>,
    pub redefinitions: Option<Address>,
    pub sweeper_traversals: Option<Address>,
}

impl Symbols {
    pub fn of(library: &Elf, bias: u64) -> Self {
        let names = [
            "_ZN12StubCodeDesc5_listE",
            "_ZN9CodeCache9_gc_epochE",
            "_ZN11JvmtiExport19_redefinition_countE",
            "_ZN14NMethodSweeper11_traversalsE",
        ];
        let [stub_list, gc_epoch, redefinitions, sweeper_traversals] =
            library.addresses(names).map(|linked| Some(linked?.wrapping_add(bias)));
        Self { stub_list, gc_epoch, redefinitions, sweeper_traversals }
    }
}
