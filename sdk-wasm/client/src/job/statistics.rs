//! Turns a statistics plan into this client's report.

use covey_shared::CohortId;
use covey_shared::encoding::Encoding;
use covey_shared::secagg::Roster;
use covey_shared::statistics::{Answers, StatisticsPlan};
use covey_shared::wire::{Reply, Request};

use super::work::{Input, Work};
use crate::context::Context;
use crate::error::Error;
use crate::platform::{Boxed, MaybeSend, fast_rng};

pub(super) struct Statistics<A> {
    pub answer: A,
    /// Until a cohort takes it.
    pub answered: Option<(StatisticsPlan, Answers)>,
}

impl<A, F> Work for Statistics<A>
where
    A: FnMut(StatisticsPlan) -> F + MaybeSend,
    F: Future<Output = Result<Answers, Error>> + MaybeSend,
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
            let plan: &StatisticsPlan = plan;
            self.answered = Some((plan.clone(), (self.answer)(plan.clone()).await?));
            Ok(())
        })
    }

    fn encode(
        &mut self,
        cx: Context<'_>,
        cohort: CohortId,
        noised: Option<Encoding>,
        _: &Roster,
    ) -> Result<Input, Error> {
        let (plan, answers) = self.answered.take().expect("a client answers before it joins");
        let vector = plan.encode(&answers, cohort, noised, &mut fast_rng(cx.platform)?);
        let vector = vector.ok_or_else(|| Error::unexpected_reply("advertise"))?;
        Ok(Input::new(cohort, plan.binding(cx.task, noised), vector))
    }
}
