//! The job that takes the place of training in a benchmark, under either protocol.

use covey_client::{Boxed, Context, Destination, Error, Input, Job, Work};
use covey_shared::ModelInfo;
use covey_shared::encoding::Encoding;
use covey_shared::vector::Vector;
use covey_shared::wire::{Reply, Request};

/// It trains nothing, and gives each sum the vector that `input` makes for it.
pub fn sending(
    input: impl FnMut(Destination<'_>, Encoding) -> Boxed<'static, Vector> + Send + 'static,
) -> Job<'static> {
    Job(Box::new(Sending { input, model: None }))
}

struct Sending<F> {
    input: F,
    model: Option<ModelInfo>,
}

impl<F: FnMut(Destination<'_>, Encoding) -> Boxed<'static, Vector> + Send> Work for Sending<F> {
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

    fn prepare<'a>(&'a mut self, _: Context<'a>, plan: &'a Reply) -> Boxed<'a, Result<(), Error>> {
        if let Reply::Plan(plan) = plan {
            self.model = Some(plan.model);
        }
        Box::pin(async { Ok(()) })
    }

    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error> {
        let known = self.model.zip(to.encoding);
        let (model, encoding) =
            known.ok_or_else(|| Error::unexpected_reply("the request to join a sum"))?;
        let binding = encoding.binding(cx.task, model.version, model.graph, model.content());
        let vector = (self.input)(to, encoding);
        Ok(Input { binding, layout: encoding.layout(), vector, preview: None })
    }
}
