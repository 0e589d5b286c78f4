//! Tests of republishing: the scheduler, the handler, and networks in virtual time.

mod handler;
mod harness;
mod network;
mod scheduler;
