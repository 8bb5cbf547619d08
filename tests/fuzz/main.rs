//! libFuzzer's entry. `STACKWEAVE_FUZZ` names the target.
#![no_main]

use std::sync::LazyLock;

use stackweave::testing::fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("STACKWEAVE_FUZZ").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("STACKWEAVE_FUZZ names no target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
