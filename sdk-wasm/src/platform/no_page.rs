//! A native client has no page around it: nothing holds it back, it caches nothing, and it does
//! not report.

use bytes::Bytes;
use covey_shared::statistics::{Answers, StatisticsPlan};
use covey_shared::training::Training;
use covey_shared::{Digest, ModelInfo};

use crate::Error;
use crate::download::Described;

pub(crate) enum StatisticsEncoder {}

impl StatisticsEncoder {
    pub async fn answer(&self, _: &StatisticsPlan) -> Result<Answers, Error> {
        match *self {}
    }
}

pub(crate) enum Eligibility {}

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

pub(crate) enum Cache {}

impl Cache {
    pub async fn blob(&self, _: Digest) -> Option<Bytes> {
        match *self {}
    }

    pub async fn version(&self, _task: &str, _: Option<u32>, _schema: &str) -> Option<Described> {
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

pub(crate) fn is_offline() -> bool {
    false
}
