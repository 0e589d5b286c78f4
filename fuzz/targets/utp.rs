//! See [`strew_fuzz::fuzz_utp`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| strew_fuzz::fuzz_utp(input));
