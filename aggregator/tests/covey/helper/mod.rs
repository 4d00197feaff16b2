//! `covey helper` and the embedded helper, as an aggregator and a helper's operator meet them.

mod access;
mod keys;
mod release;
mod replies;
mod storage;
mod support;
