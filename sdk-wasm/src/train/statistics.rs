//! Turns a statistics plan into this client's report. The TypeScript layer works out the answers.

use covey_shared::CohortId;
use covey_shared::encoding::Encoding;
use covey_shared::secagg::Terms;
use covey_shared::statistics::{Answers, StatisticsPlan};
use rand::rngs::StdRng;

use super::device::Device;
use super::work::Input;
use crate::Error;
use crate::platform::StatisticsEncoder;

pub(super) struct StatisticsReporter<'a> {
    pub device: Device<'a>,
    pub encoder: &'a StatisticsEncoder,
    pub rng: StdRng,
    /// Until a cohort takes it.
    pub answered: Option<(StatisticsPlan, Answers)>,
}

impl StatisticsReporter<'_> {
    pub async fn answer(&mut self, plan: &StatisticsPlan) -> Result<(), Error> {
        self.answered = Some((plan.clone(), self.encoder.answer(plan).await?));
        Ok(())
    }

    /// Spends the answers on one cohort.
    pub fn encode(&mut self, cohort: CohortId, noised: Option<Encoding>) -> Result<Input, Error> {
        let (plan, answers) = self.answered.take().expect("a client answers before it joins");
        let vector = plan.encode(&answers, cohort, noised, &mut self.rng);
        let vector = vector.ok_or_else(|| Error::unexpected_reply("advertise"))?;
        let binding = plan.binding(self.device.task, noised);
        Ok(Input {
            terms: Terms { cohort, binding, layout: vector.layout() },
            vector,
            preview: None,
        })
    }
}
