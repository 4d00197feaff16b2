//! Tests of the real binary, linked as one.

mod cli;
mod limits;
mod rounds;
mod routes;
mod support;
