//! Tests of the real binary, linked as one.

mod cli;
mod cohorts;
mod faults;
mod limits;
mod rounds;
mod routes;
mod support;
mod tampering;
