//! See [`strew_fuzz::manifest`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| strew_fuzz::manifest(input));
