//! Feeds libFuzzer's inputs to the target that `AEE_TARGET` names.

#![no_main]

use std::sync::LazyLock;

static CHECK: LazyLock<aee_fuzz::Check> = LazyLock::new(|| {
    let name = std::env::var("AEE_TARGET").unwrap_or_default();
    aee_fuzz::TARGETS.iter().find(|(known, _)| *known == name).expect("AEE_TARGET names a target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
