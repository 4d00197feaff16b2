//! The seam between a client and whatever runs its model: weights and a plan in, an update or a
//! tally out.

use covey_shared::ModelInfo;
use covey_shared::encoding::Rows;
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::weights::Shape;
use covey_shared::wire::Plan;

use crate::cache::Purpose;
use crate::context::Context;
use crate::download::{Retained, Tables, Version};
use crate::error::Error;
use crate::platform::{Boxed, MaybeSend};
use crate::progress::Progress;

/// The kind of record in the device's state that has [`Update::local`].
pub const LOCAL_RECORD: &str = "local";

/// The client calls `load`, and then `train` or `score`, for each plan. It may drop any of their
/// futures at any await. It sees to the policy, clipping, noise and masks itself.
pub trait Trainer: MaybeSend {
    /// Whether it has this version's graph and `[data]` from an earlier one, which saves a download.
    fn has_graph(&self, _: &ModelInfo) -> bool {
        false
    }

    /// Takes a version's weights, and says where its shared tensors lie among them. This must not
    /// depend on the client's data: under noise, only later failures are hidden from the server.
    fn load<'a>(
        &'a mut self,
        cx: Context<'a>,
        version: &'a Version,
    ) -> Boxed<'a, Result<Shape, Error>>;

    fn train<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Update, Error>>;

    fn score<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        scoring: Scoring,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Tally, Error>>;
}

/// What training made of a version.
#[derive(Default)]
pub struct Update {
    /// The new shared parameters minus the old.
    pub values: Vec<f32>,
    /// The same for the rows that changed, by table.
    pub rows: Vec<Rows>,
    pub examples: u64,
    pub steps: u64,
    /// What the trained values were divided by, if the plan says to normalize by steps.
    pub effective_steps: Option<f32>,
    /// Means over the examples. A round has each only if none of its clients leaves it out.
    pub loss: Option<f32>,
    pub accuracy: Option<f32>,
    /// What stays on this device. The client stores it if it accepts the rest.
    pub local: Option<Vec<u8>>,
}

/// A version that a trainer has loaded. The client gets its shards back when this is dropped, so
/// the next version needs only those that changed.
pub(super) struct Loaded<'a> {
    cx: Context<'a>,
    retained: Retained,
}

impl Drop for Loaded<'_> {
    fn drop(&mut self) {
        let retained = std::mem::take(&mut self.retained);
        self.cx.client.remember(self.cx.task, |memory| memory.retained = retained);
    }
}

impl<'a> Loaded<'a> {
    pub async fn new(
        cx: Context<'a>,
        trainer: &mut dyn Trainer,
        Plan { model, training, .. }: &Plan,
        purpose: Purpose,
    ) -> Result<(Self, Shape), Error> {
        cx.reporter.report(Progress::Downloading { version: model.version }).await;
        let retained = cx.client.remember(cx.task, |memory| std::mem::take(&mut memory.retained));
        let (mut this, downloader) = (Self { cx, retained }, cx.downloader());
        let (described, has_graph) =
            ((*model, Some(training.clone().into())), trainer.has_graph(model));
        let version = downloader.version(described, purpose, has_graph, &this.retained).await?;
        let shape = trainer.load(cx, &version).await?;
        downloader.keep(version, &mut this.retained).await?;
        Ok((this, shape))
    }

    pub fn tables(&mut self) -> Option<&mut Tables> {
        self.retained.tables.as_mut()
    }
}
