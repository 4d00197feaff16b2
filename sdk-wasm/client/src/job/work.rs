//! All that a session knows of the kind of its work.

use covey_shared::encoding::Encoding;
use covey_shared::policy::Offer;
use covey_shared::secagg::{Roster, Terms};
use covey_shared::vector::Vector;
use covey_shared::wire::{Plan, Reply, Request};
use covey_shared::{CohortId, Digest};

use crate::context::Context;
use crate::error::Error;
use crate::platform::{Boxed, MaybeSend};

/// What a cohort takes.
pub struct Input {
    pub terms: Terms,
    /// It is awaited only when it is masked, so that a benchmark need not hold every client's at once.
    pub vector: Boxed<'static, Vector>,
    /// The start of the update, if the app asked to see it.
    pub preview: Option<Vec<f32>>,
}

impl Input {
    pub(super) fn new(cohort: CohortId, binding: Digest, vector: Vector) -> Self {
        let terms = Terms { cohort, binding, layout: vector.layout() };
        Self { terms, vector: Box::pin(async { vector }), preview: None }
    }
}

pub trait Work: MaybeSend {
    /// Its tickets are stored under this.
    fn name(&self) -> &'static str;

    /// The request for admission, once a plan has named a version or before.
    fn check_in<'a>(
        &self,
        cx: Context<'a>,
        schema: Option<&'a str>,
        planned: Option<u32>,
    ) -> Boxed<'a, Request<'a>>;

    /// What a plan for a model asks of the client's policy.
    fn offer(&self, plan: &Plan) -> Offer {
        plan.offer(false)
    }

    /// Whether the client itself must find out if an upload counted, before it joins again. Where
    /// it checks in with a dedup tag, the aggregator knows.
    fn may_count_twice(&self) -> bool {
        false
    }

    /// Does what the plan says. The future may be dropped at any await.
    fn prepare<'a>(&'a mut self, cx: Context<'a>, plan: &'a Reply) -> Boxed<'a, Result<(), Error>>;

    /// Spends what was prepared on one cohort, whose roster came with the `encoding`.
    fn encode(
        &mut self,
        cx: Context<'_>,
        cohort: CohortId,
        encoding: Option<Encoding>,
        roster: &Roster,
    ) -> Result<Input, Error>;

    /// The first failure that zeros stood in for. The app hears of it when the session ends.
    fn hidden_failure(&mut self) -> Option<Error> {
        None
    }
}
