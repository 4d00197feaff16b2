//! A client's own account of the privacy that it has spent on a task, which no server can reset.

use covey_shared::Digest;
use covey_shared::batch::{Nonce, Terms};
use covey_shared::encoding::Encoding;
use covey_shared::privacy::DpGuarantee;
use covey_shared::secagg::Sizing;

use crate::client::Client;
use crate::error::Error;

/// The ledger that has the cost of each participation in a cohort, as a little-endian `f64`.
const COHORTS: &str = "ledger";
/// The ledger of [`Payment`]s.
const BATCHES: &str = "batches";
/// A NaN, which stands in [`COHORTS`] for a payment. Version 0.1.0 of the SDK reads only that ledger,
/// and takes this for a participation that no limit on epsilon affords.
const IN_BATCH: [u8; 8] = 0x7ff8_0000_0000_0000_u64.to_le_bytes();

/// The digest of a batch's terms, a report's nonce, and its cost, which is 0 in an exact sum. One
/// write both pays for the report and claims the batch for it. Only a batch's first payment counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Payment(pub [u8; Payment::LEN]);

impl Payment {
    const LEN: usize = 32 + 16 + 8;

    pub fn new(batch: Digest, nonce: Nonce, guarantee: Option<DpGuarantee>) -> Self {
        let mut bytes = [0; Self::LEN];
        bytes[..32].copy_from_slice(&batch.0);
        bytes[32..48].copy_from_slice(&nonce.0);
        bytes[48..].copy_from_slice(&guarantee.map_or(0.0, |own| own.cost).to_le_bytes());
        Self(bytes)
    }

    fn batch(&self) -> &[u8] {
        &self.0[..32]
    }

    pub fn nonce(self) -> Nonce {
        Nonce(std::array::from_fn(|at| self.0[32 + at]))
    }

    pub fn cost(self) -> Option<f64> {
        Some(f64::from_le_bytes(*self.0.last_chunk()?)).filter(|&cost| cost != 0.0)
    }
}

fn damaged() -> Error {
    Error::Storage("the record of spent privacy is damaged".into())
}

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
        let mut costs = self.ledger(COHORTS, &[]).await?;
        costs.extend(guarantee.cost.to_le_bytes());
        self.afford(guarantee, &costs, &self.payments(&[]).await?)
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

    /// The same for a batch, whose bound and noise the client has checked against its encoding.
    pub fn in_batch(self, terms: &Terms) -> Result<Self, Error> {
        if self.guarantee.is_some() != (terms.sigma > 0) {
            return Err(Error::Protocol("its batch's noise is not what its plan said".into()));
        }
        let kept = |guarantee| DpGuarantee { cost: terms.cost(), ..guarantee };
        Ok(Self { guarantee: self.guarantee.map(kept), ..self })
    }

    /// Writes down a participation in a cohort, and judges the ledgers again: another tab or process
    /// may have spent since the check.
    pub async fn spend(self) -> Result<(), Error> {
        let Some(guarantee) = self.guarantee else { return Ok(()) };
        let costs = self.ledger(COHORTS, &guarantee.cost.to_le_bytes()).await?;
        self.afford(guarantee, &costs, &self.payments(&[]).await?)
    }

    pub async fn has_paid_for(self, batch: Digest) -> Result<bool, Error> {
        Ok(self.payments(&[]).await?.iter().any(|paid| paid.batch() == batch.0))
    }

    /// Writes down a report unless that has been done, and judges it by what was written before it.
    /// `false` if another report has the batch.
    pub async fn pay(self, payment: Payment) -> Result<bool, Error> {
        let first = |all: &[Payment]| all.iter().position(|paid| paid.batch() == payment.batch());
        let mut payments = self.payments(&[]).await?;
        if first(&payments).is_none() {
            self.check().await?;
            if self.guarantee.is_some() {
                self.ledger(COHORTS, &IN_BATCH).await?;
            }
            payments = self.payments(&payment.0).await?;
        }
        let Some(at) = first(&payments).filter(|&at| payments[at] == payment) else {
            return Ok(false);
        };
        if let Some(guarantee) = self.guarantee {
            self.afford(guarantee, &self.ledger(COHORTS, &[]).await?, &payments[..=at])?;
        }
        Ok(true)
    }

    async fn ledger(self, kind: &str, entry: &[u8]) -> Result<Vec<u8>, Error> {
        self.client.device_state.ledger(self.task, kind, entry.into()).await
    }

    async fn payments(self, entry: &[u8]) -> Result<Vec<Payment>, Error> {
        let ledger = match self.ledger(BATCHES, entry).await {
            // An exact sum costs nothing, so it does without storage, which a browser may deny.
            Err(_) if self.guarantee.is_none() => self.client.remember(self.task, |memory| {
                memory.payments.extend(entry);
                memory.payments.clone()
            }),
            ledger => ledger?,
        };
        let (payments, []) = ledger.as_chunks() else { return Err(damaged()) };
        Ok(payments.iter().copied().map(Payment).collect())
    }

    fn afford(
        self,
        guarantee: DpGuarantee,
        costs: &[u8],
        payments: &[Payment],
    ) -> Result<(), Error> {
        let (costs, []) = costs.as_chunks() else { return Err(damaged()) };
        let (mut count, mut cost) = (0, 0.0);
        for &own in costs.iter().filter(|&&entry| entry != IN_BATCH) {
            (count, cost) = (count + 1, cost + f64::from_le_bytes(own));
        }
        for (at, payment) in payments.iter().enumerate() {
            if let Some(own) = payment.cost()
                && payments[..at].iter().all(|earlier| earlier.batch() != payment.batch())
            {
                (count, cost) = (count + 1, cost + own);
            }
        }
        let dp_policy = self.client.policy.privacy;
        let fits = count <= guarantee.max_participations as usize
            && dp_policy.is_none_or(|dp_policy| dp_policy.affords(guarantee, cost));
        fits.then_some(()).ok_or(Error::BudgetSpent)
    }
}
