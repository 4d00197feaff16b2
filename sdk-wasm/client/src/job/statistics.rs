//! Turns a statistics plan into this client's report.

use std::pin::Pin;

use covey_shared::statistics::{Answers, Encoder, StatisticsPlan};
use covey_shared::wire::{Reply, Request};

use super::work::{Destination, Input, Work};
use crate::context::Context;
use crate::error::{CALLBACK, Error};
use crate::platform::{Boxed, MaybeSend, fast_rng, read_query};

pub(super) struct Statistics<S, F> {
    source: Option<S>,
    /// Outlasts a `prepare` that is dropped.
    reading: Option<Pin<Box<F>>>,
    /// The last plan. Until the records have been read, the answers are those of none.
    answered: Option<(StatisticsPlan, Answers)>,
    failure: Option<Error>,
}

impl<S, F> Statistics<S, F>
where
    S: FnOnce(Encoder) -> F,
    F: Future<Output = Result<Encoder, Error>>,
{
    pub fn new(source: S) -> Self {
        Self { source: Some(source), reading: None, answered: None, failure: None }
    }

    async fn answer(&mut self, plan: &StatisticsPlan) -> Result<(), Error> {
        let (last, answers) = match &mut self.answered {
            Some(answered) => answered,
            empty => {
                let encoder = Encoder::new(read_query(&plan.query)?, plan.strings)?;
                let none = encoder.answers()?;
                let unread = || Error::Data("the records could not be read".into());
                self.reading = Some(Box::pin(self.source.take().ok_or_else(unread)?(encoder)));
                empty.insert((plan.clone(), none))
            }
        };
        // Whether the records fit a query is a bit about them, and many such bits would spell them out.
        if (&last.query, last.strings) != (&plan.query, plan.strings) {
            return Err(Error::Policy("the task changed what it asks for during this call".into()));
        }
        last.clone_from(plan);
        if let Some(reading) = &mut self.reading {
            let read = reading.await.and_then(|encoder| Ok(encoder.answers()?));
            self.reading = None;
            self.failure = read.map(|own| *answers = own).err();
        }
        // Under noise, records that do not fit fail the call only after it, out of the server's sight.
        let is_shown = |error: &mut Error| {
            plan.privacy.is_none() || [CALLBACK, Error::Aborted.code()].contains(&error.code())
        };
        let Some(error) = self.failure.take_if(is_shown) else { return Ok(()) };
        self.answered = None;
        Err(error)
    }
}

impl<S, F> Work for Statistics<S, F>
where
    S: FnOnce(Encoder) -> F + MaybeSend,
    F: Future<Output = Result<Encoder, Error>> + MaybeSend,
{
    fn name(&self) -> &'static str {
        "report"
    }

    fn check_in<'a>(
        &self,
        cx: Context<'a>,
        schema: Option<&'a str>,
        planned: Option<u32>,
    ) -> Boxed<'a, Request<'a>> {
        Box::pin(async move { Request::Report { schema, dedup_tag: cx.dedup_tag(planned).await } })
    }

    fn prepare<'a>(&'a mut self, _: Context<'a>, plan: &'a Reply) -> Boxed<'a, Result<(), Error>> {
        Box::pin(async move {
            let Reply::Survey(plan) = plan else { return Err(Error::unexpected_reply("check-in")) };
            self.answer(plan).await
        })
    }

    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error> {
        let (plan, answers) = self.answered.as_ref().expect("a client answers before it joins");
        let vector = plan.encode(answers, to.id, to.encoding, to.draw, &mut fast_rng(cx.platform)?);
        let vector = vector.ok_or_else(|| Error::unexpected_reply("advertise"))?;
        Ok(Input::new(plan.binding(cx.task, to.encoding), vector))
    }

    fn hidden_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}
