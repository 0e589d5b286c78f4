//! Writes each target's seeds where `cargo fuzz` looks for them.

use std::{fs, io, path::Path};

fn main() -> io::Result<()> {
    for (name, _, seeds) in strew_fuzz::TARGETS {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
        fs::create_dir_all(&directory)?;
        seeds()
            .iter()
            .zip(0..)
            .try_for_each(|(seed, at)| fs::write(directory.join(format!("seed-{at}")), seed))?;
    }
    Ok(())
}
