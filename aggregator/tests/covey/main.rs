//! Tests of the real binary, linked as one.

mod cli;
mod rounds;
mod routes;
mod support;
