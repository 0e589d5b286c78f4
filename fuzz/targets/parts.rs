//! See [`strew_fuzz::parts`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| strew_fuzz::parts(input));
