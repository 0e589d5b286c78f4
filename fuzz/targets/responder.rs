//! See [`strew_fuzz::responder`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| strew_fuzz::responder(input));
