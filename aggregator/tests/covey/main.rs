//! Tests of the real binary, linked as one.

mod admin;
mod barring;
mod cli;
mod cohorts;
mod faults;
mod files;
mod helper;
mod images;
mod limits;
mod pushes;
mod reader;
mod reports;
mod rounds;
mod routes;
mod support;
mod tampering;
mod visitors;
