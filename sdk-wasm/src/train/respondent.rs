//! Turns a survey into this client's report. The TypeScript layer works out the answers.

use covey_shared::CohortId;
use covey_shared::encoding::Encoding;
use covey_shared::secagg::Terms;
use covey_shared::statistics::{Answers, Survey};
use rand::rngs::StdRng;

use super::device::Device;
use super::work::Input;
use crate::Error;
use crate::platform::Clerk;

pub(super) struct Respondent<'a> {
    pub device: Device<'a>,
    pub clerk: &'a Clerk,
    pub rng: StdRng,
    /// Until a cohort takes it.
    pub answered: Option<(Survey, Answers)>,
}

impl Respondent<'_> {
    pub async fn answer(&mut self, survey: &Survey) -> Result<(), Error> {
        self.answered = Some((survey.clone(), self.clerk.answer(survey).await?));
        Ok(())
    }

    /// Spends the answers on one cohort.
    pub fn encode(&mut self, cohort: CohortId, noised: Option<Encoding>) -> Result<Input, Error> {
        let (survey, answers) = self.answered.take().expect("a client answers before it joins");
        let vector = survey.encode(&answers, cohort, noised, &mut self.rng);
        let vector = vector.ok_or_else(|| Error::unexpected_reply("advertise"))?;
        let subject = survey.subject(self.device.task, noised);
        Ok(Input {
            terms: Terms { cohort, subject, layout: vector.layout() },
            vector,
            preview: None,
        })
    }
}
