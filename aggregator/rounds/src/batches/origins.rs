//! The origins by which clients reach the aggregator. A batch's terms name one, so each has its own
//! batches. Unless the task states its origin, it is whatever clients say, and so is bounded.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_shared::batch::origin;
use covey_shared::{Code, Refusal};

use super::planner::Work;
use super::retry::Retry;

const MOST_ORIGINS: usize = 4;
const MAX_BYTES: usize = 300;
/// An origin keeps its place for this long after a request, so that made-up ones cannot have the
/// helper open batches without pause.
const LEAST_STAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Origin {
    /// The batches that it waits to have opened, one of each kind at most.
    pub wanted: Vec<Work>,
    pub retry: Retry,
    /// That have come since this host began, or were there then.
    pub reports: u64,
    asked: Duration,
}

impl Origin {
    pub fn want(&mut self, work: Work) {
        if !self.wanted.iter().any(|own| own.kind() == work.kind()) {
            self.wanted.push(work);
        }
    }
}

pub struct Origins {
    pub known: BTreeMap<String, Origin>,
    stated: Option<String>,
}

impl Origins {
    pub fn new(stated: Option<&str>) -> Self {
        let stated = stated.map(|stated| origin(stated).to_owned());
        let known = stated.iter().map(|name| (name.clone(), Origin::default())).collect();
        Self { known, stated }
    }

    /// Takes up the origin of a stored batch, unless the task now states another.
    pub fn resume(&mut self, name: &str) {
        if self.stated.is_none() {
            self.known.entry(name.into()).or_default();
        }
    }

    /// The one that most clients use, for the requests that name none.
    pub fn main(&self) -> Option<&str> {
        let busiest = self.known.iter().max_by_key(|(_, own)| (own.reports, own.asked));
        busiest.map(|(name, _)| name.as_str())
    }

    /// Notes a client's origin. It may displace one whose batches are not `in_use`.
    pub fn admit(
        &mut self,
        name: &str,
        in_use: impl Fn(&str) -> bool,
        now: Duration,
    ) -> Result<(), Refusal> {
        if !self.known.contains_key(name) {
            self.displace_one(name, in_use, now)?;
        }
        self.known.entry(name.into()).or_default().asked = now;
        Ok(())
    }

    fn displace_one(
        &mut self,
        name: &str,
        in_use: impl Fn(&str) -> bool,
        now: Duration,
    ) -> Result<(), Refusal> {
        let is_text = name.bytes().all(|byte| byte.is_ascii_graphic());
        if !is_text || !(1..=MAX_BYTES).contains(&name.len()) || origin(name) != name {
            return Err(Code::Malformed.because("the message does not name a server's origin"));
        }
        if let Some(stated) = &self.stated {
            return Err(Code::ForbiddenOrigin.because(format!(
                "the task's `helper.origin` is {stated:?}, and this client reached the server at \
                 {name:?}; connect to that origin, or change the setting"
            )));
        }
        if self.known.len() >= MOST_ORIGINS {
            let is_idle = |name: &str, own: &Origin| now >= own.asked + LEAST_STAY && !in_use(name);
            let idle = self.known.iter().filter(|(name, own)| is_idle(name, own));
            let idlest = idle.min_by_key(|(_, own)| (own.reports, own.asked));
            let idlest = idlest.map(|(name, _)| name.clone()).ok_or_else(|| {
                Code::ForbiddenOrigin.because(format!(
                    "the task has batches for {MOST_ORIGINS} origins other than {name:?}; state the \
                     server's own in `helper.origin`"
                ))
            })?;
            self.known.remove(&idlest);
        }
        Ok(())
    }
}
