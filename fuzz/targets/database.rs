//! See [`strew_fuzz::fuzz_database`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| strew_fuzz::fuzz_database(input));
