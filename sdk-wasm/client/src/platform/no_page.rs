//! A native client has no page around it: nothing holds it back, and it caches nothing.

use bytes::Bytes;
use covey_shared::training::Training;
use covey_shared::{Digest, ModelInfo};

pub enum Eligibility {}

impl Eligibility {
    pub async fn hold(&self, _idle: bool) -> Option<String> {
        match *self {}
    }

    pub async fn heard(&self) {
        match *self {}
    }

    pub async fn take_turn(&self) -> bool {
        match *self {}
    }

    pub fn has_turn(&self) -> bool {
        match *self {}
    }

    pub fn is_alone(&self) -> bool {
        match *self {}
    }
}

pub enum Cache {}

impl Cache {
    pub async fn blob(&self, _: Digest) -> Option<Bytes> {
        match *self {}
    }

    pub async fn version(
        &self,
        _task: &str,
        _: Option<u32>,
        _schema: &str,
    ) -> Option<(ModelInfo, Option<Box<Training>>)> {
        match *self {}
    }

    pub fn serve(&self, _task: &str, _version: u32, _schema: &str) {
        match *self {}
    }

    pub fn works(&self) -> bool {
        match *self {}
    }

    pub fn save(
        &self,
        _task: &str,
        _: (&ModelInfo, Option<&Training>),
        _fresh: &[(Digest, Bytes)],
        _shards: &[(Digest, Option<Bytes>)],
        _how: &str,
    ) {
        match *self {}
    }
}
