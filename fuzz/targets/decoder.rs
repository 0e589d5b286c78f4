//! See [`strew_fuzz::decoder`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| strew_fuzz::decoder(input));
