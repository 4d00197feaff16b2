//! Turns a plan into this client's update, and that into a sum's input.

use covey_shared::Digest;
use covey_shared::encoding::{Contribution, Failure, allowance};
use covey_shared::staleness::discount;
use covey_shared::weights::Shape;
use covey_shared::wire::{Plan, Reply, Request};

use super::trainer::{LOCAL_RECORD, Loaded, Trainer, Update};
use super::work::{Destination, Input, Work};
use crate::cache::Purpose;
use crate::context::Context;
use crate::error::Error;
use crate::platform::{Boxed, fast_rng};
use crate::progress::Progress;

/// With the start of the update, if the app asked to see it.
type Trained = (Contribution, Option<Vec<f32>>);

pub(super) struct Training<'a> {
    trainer: Box<dyn Trainer + 'a>,
    preview: Option<usize>,
    /// The last graph that the trainer was asked to train, and its shape.
    graph: Option<(Digest, Shape)>,
    /// Until a sum takes it. A restart of the server then costs no second training.
    trained: Option<(Plan, Trained)>,
    failure: Option<Error>,
}

impl<'a> Training<'a> {
    pub fn new(trainer: Box<dyn Trainer + 'a>, preview: Option<usize>) -> Self {
        Self { trainer, preview, graph: None, trained: None, failure: None }
    }

    async fn train(&mut self, cx: Context<'_>, plan: &Plan) -> Result<Trained, Error> {
        if plan.model.tables.is_some() && plan.privacy.is_some() {
            return Err(Error::Protocol("its plan has tables, which cannot have noise".into()));
        }
        let (mut loaded, shape) =
            Loaded::new(cx, &mut *self.trainer, plan, Purpose::Training).await?;
        let statistics = shape.statistics();
        self.graph = Some((plan.model.graph, shape));
        let Update { values, rows, examples, steps, effective_steps, loss, accuracy, local } =
            self.trainer.train(cx, plan, loaded.tables()).await?;
        let preview = self.preview.map(|count| values[..count.min(values.len())].to_vec());
        let contribution = Contribution::new(values, examples, plan.max_weight, loss, accuracy)?
            .with_statistics(statistics)
            .with_steps(effective_steps)
            .with_allowance(allowance(&plan.training, steps))
            .with_rows(rows)?;
        if let Some(local) = local {
            cx.client.device_state.write(cx.task, LOCAL_RECORD, local).await?;
        }
        Ok((contribution, preview))
    }

    /// The server chooses the model and how the data is read, so it could make training fail for
    /// just the data that it is curious about. Under noise the client therefore goes on as any
    /// other does, with zeros, and only its app hears why.
    fn stand_in(&mut self, cx: Context<'_>, plan: &Plan, error: Error) -> Result<Trained, Error> {
        let is_hidden = plan.privacy.is_some() && error.may_depend_on_data();
        let known =
            self.graph.as_ref().filter(|(graph, _)| is_hidden && *graph == plan.model.graph);
        let Some((_, shape)) = known else { return Err(error) };
        let failure = if error.code() == "diverged" { Failure::Diverged } else { Failure::Other };
        cx.reporter.interrupt(Progress::Failed { cause: error.to_string() });
        self.failure.get_or_insert(error);
        // They must suit just the encodings that a true update would.
        let zeros = Contribution::failed(shape.len(), failure)
            .with_statistics(shape.statistics())
            .with_steps(plan.training.normalize_steps.then_some(1.0));
        Ok((zeros, None))
    }
}

impl Work for Training<'_> {
    fn name(&self) -> &'static str {
        "train"
    }

    fn check_in<'a>(
        &self,
        _: Context<'a>,
        schema: Option<&'a str>,
        _: Option<u32>,
    ) -> Boxed<'a, Request<'a>> {
        Box::pin(async move { Request::CheckIn { schema, origin: None, reported: None } })
    }

    fn may_count_twice(&self) -> bool {
        true
    }

    fn prepare<'a>(&'a mut self, cx: Context<'a>, plan: &'a Reply) -> Boxed<'a, Result<(), Error>> {
        Box::pin(async move {
            let Reply::Plan(plan) = plan else { return Err(Error::unexpected_reply("check-in")) };
            let plan: &Plan = plan;
            if self.trained.as_ref().is_none_or(|(done, _)| done != plan) {
                let trained = self.train(cx, plan).await;
                let trained = trained.or_else(|error| self.stand_in(cx, plan, error))?;
                self.trained = Some((plan.clone(), trained));
            }
            Ok(())
        })
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn update_mut(&mut self) -> Option<&mut Vec<f32>> {
        self.trained.as_mut().map(|(_, (contribution, _))| contribution.update_mut())
    }

    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error> {
        let encoding = to.encoding.ok_or_else(|| Error::unexpected_reply("advertise"))?;
        let (Plan { model, .. }, (contribution, preview)) =
            self.trained.take().expect("a client trains before it joins");
        if !encoding.suits(&contribution) {
            return Err(Error::Protocol("its encoding does not have the model's length".into()));
        }
        let (version, weights) = match to.window {
            None => (model.version, model.content()),
            Some(window) => (window.newest, window.digest()),
        };
        let binding = encoding.binding(cx.task, version, model.graph, weights);
        let contribution = contribution.discounted(discount(to.staleness));
        let rng = &mut fast_rng(cx.platform)?;
        let vector = match encoding.noise() {
            Some(_) => encoding.encode_noised(&contribution, to.draw, rng),
            None => encoding.encode_exact(&contribution, to.clients, rng),
        };
        Ok(Input { preview, ..Input::new(binding, vector) })
    }

    fn hidden_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}
