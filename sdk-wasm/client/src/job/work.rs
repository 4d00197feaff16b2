//! All that a session knows of the kind of its work.

use covey_shared::encoding::Encoding;
use covey_shared::policy::Offer;
use covey_shared::privacy::{Mechanism, Noise};
use covey_shared::staleness::VersionWindow;
use covey_shared::vector::{Layout, Vector};
use covey_shared::wire::{Plan, Reply, Request};
use covey_shared::{CohortId, Digest};
use rand::rngs::StdRng;

use crate::context::Context;
use crate::error::Error;
use crate::platform::{Boxed, MaybeSend};

pub type Draw = fn(Noise, &mut StdRng) -> i64;

/// For a sum to which clients add no noise.
pub(crate) fn no_draw(noise: Noise, _: &mut StdRng) -> i64 {
    assert!(noise.mechanism != Mechanism::Distributed, "the mechanism is that of the plan");
    0
}

/// The cohort or the batch into whose sum an input goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// It seeds the hashes of a table of strings.
    pub id: CohortId,
    pub encoding: Option<Encoding>,
    /// The client's own noise in a lane.
    pub draw: Draw,
    /// The most inputs that the sum may have.
    pub clients: u32,
    /// The fewest.
    pub fewest: u32,
    /// How many versions the plan is behind the newest that the sum takes.
    pub staleness: u32,
    /// The versions that an asynchronous cohort takes.
    pub window: Option<&'a VersionWindow>,
}

/// What a sum takes.
pub struct Input {
    /// Names the work to a cohort's keys. A batch's terms name the plan itself.
    pub binding: Digest,
    pub layout: Layout,
    /// It is awaited only when it is masked, so that a benchmark need not hold every client's at once.
    pub vector: Boxed<'static, Vector>,
    /// The start of the update, if the app asked to see it.
    pub preview: Option<Vec<f32>>,
}

impl Input {
    pub(super) fn new(binding: Digest, vector: Vector) -> Self {
        Self { binding, layout: vector.layout(), vector: Box::pin(async { vector }), preview: None }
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

    /// The values of the update that was prepared, which a simulation keeps on disk until `encode`.
    #[cfg(not(target_arch = "wasm32"))]
    fn update_mut(&mut self) -> Option<&mut Vec<f32>> {
        None
    }

    /// Spends what was prepared on one sum.
    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error>;

    /// The first failure that zeros stood in for. The app hears of it when the session ends.
    fn hidden_failure(&mut self) -> Option<Error> {
        None
    }
}
