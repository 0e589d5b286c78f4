//! Checks the structure of the workspace by parsing its source files.

mod cycles;
mod modules;
mod names;
mod sans_io;
