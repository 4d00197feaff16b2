//! A client's own account of the privacy that it has spent on a task, which no server can reset.

use covey_shared::encoding::Encoding;
use covey_shared::privacy::DpGuarantee;
use covey_shared::secagg::Sizing;

use crate::client::Client;
use crate::error::Error;

/// The task's ledger holds the cost of each participation, as a little-endian `f64`.
#[derive(Clone, Copy)]
pub(super) struct Budget<'a> {
    pub client: &'a Client,
    pub task: &'a str,
    pub guarantee: Option<DpGuarantee>,
}

impl Budget<'_> {
    /// Whether the policy accepts the guarantee, and the budget covers one more participation.
    pub async fn check(self) -> Result<(), Error> {
        if let Some(dp_policy) = self.client.policy.privacy {
            dp_policy.check(self.guarantee)?;
        }
        let Some(guarantee) = self.guarantee else { return Ok(()) };
        let mut ledger = self.client.device_state.ledger(self.task, Vec::new()).await?;
        ledger.extend(guarantee.cost.to_le_bytes());
        self.afford(guarantee, &ledger)
    }

    /// Puts what a sealed cohort really costs in place of what the plan said.
    pub fn in_cohort(self, encoding: Option<Encoding>, sizing: Sizing) -> Result<Self, Error> {
        let collusion = self.client.policy.min_collusion;
        let guarantee = (self.guarantee.zip(encoding))
            .and_then(|(guarantee, encoding)| guarantee.as_kept(encoding, sizing, collusion));
        if guarantee.is_none()
            && (self.guarantee.is_some() || encoding.and_then(Encoding::noise).is_some())
        {
            return Err(Error::Protocol("its cohort's noise is not what its plan said".into()));
        }
        Ok(Self { guarantee, ..self })
    }

    /// Writes a participation down, and judges the ledger again: another tab or process may have
    /// spent since the check.
    pub async fn spend(self) -> Result<(), Error> {
        let Some(guarantee) = self.guarantee else { return Ok(()) };
        let entry = guarantee.cost.to_le_bytes().into();
        self.afford(guarantee, &self.client.device_state.ledger(self.task, entry).await?)
    }

    fn afford(self, guarantee: DpGuarantee, ledger: &[u8]) -> Result<(), Error> {
        let (costs, []) = ledger.as_chunks() else {
            return Err(Error::Storage("the record of spent privacy is damaged".into()));
        };
        let cost = costs.iter().map(|&bytes| f64::from_le_bytes(bytes)).sum();
        let fits = costs.len() <= guarantee.max_participations as usize
            && self
                .client
                .policy
                .privacy
                .is_none_or(|dp_policy| dp_policy.affords(guarantee, cost));
        fits.then_some(()).ok_or(Error::BudgetSpent)
    }
}
