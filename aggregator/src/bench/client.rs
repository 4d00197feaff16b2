//! The clients of `covey bench`. They run the real protocol on inputs that fill the whole ring.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, bail, ensure};
use bytes::Bytes;
use covey_rounds::Kernels;
use covey_server::lock;
use covey_shared::encoding::Encoding;
use covey_shared::secagg::client::{Advertised, Policy};
use covey_shared::secagg::{Roster, Sizing, Step, Terms};
use covey_shared::vector::Vector;
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Ticket};
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use rand::seq::index;
use rand::{RngExt, SeedableRng};
use reqwest::Url;
use tokio::sync::{Barrier, Notify, Semaphore};

use super::table::{self, RowTotals};
use super::{TASK, accumulate, fingerprint};

/// Up to this much in all, a cohort's uploads are made first and then sent at the same moment. Past
/// it, this much is under way at a time.
const HELD_BYTES: usize = 4 << 30;

#[derive(Debug, thiserror::Error)]
#[error("a cohort went on without a client")]
struct Late;

/// What a cohort's clients share here, and could not in life.
struct Script {
    leavers: Vec<usize>,
    all_masked: Barrier,
    all_revealed: Barrier,
}

impl Script {
    fn new(sizing: Sizing) -> Self {
        let (clients, staying) = (sizing.clients() as usize, sizing.min_survivors() as usize);
        let rng = &mut StdRng::from_rng(&mut UnwrapErr(SysRng));
        let leavers = index::sample(rng, clients, clients - staying).into_vec();
        Self { leavers, all_masked: Barrier::new(staying), all_revealed: Barrier::new(staying) }
    }
}

pub struct BenchClients {
    server: Url,
    scripts: Mutex<HashMap<CohortId, Arc<Script>>>,
    plain_sum: Mutex<Vec<i64>>,
    table: table::Args,
    pub plain_rows: Mutex<RowTotals>,
    upload_bytes: Mutex<usize>,
    /// More threads than cores would only starve those that carry the messages.
    cores: Semaphore,
    at_once: bool,
    held_uploads: Semaphore,
    /// Notified when all of a cohort have revealed their shares.
    pub unmasking: Notify,
}

impl BenchClients {
    pub fn new(
        server: Url,
        clients: u32,
        length: usize,
        table: table::Args,
        upload_bytes: usize,
    ) -> Self {
        let fitting = HELD_BYTES / upload_bytes;
        Self {
            server,
            scripts: Mutex::default(),
            plain_sum: Mutex::new(vec![0; length]),
            table,
            plain_rows: Mutex::default(),
            upload_bytes: Mutex::default(),
            cores: Semaphore::new(rayon::current_num_threads()),
            at_once: clients as usize <= fitting,
            held_uploads: Semaphore::new(fitting),
            unmasking: Notify::new(),
        }
    }

    pub fn plain_sum(&self) -> String {
        fingerprint(&lock(&self.plain_sum), &lock(&self.plain_rows))
    }

    pub fn upload_bytes(&self) -> usize {
        *lock(&self.upload_bytes)
    }

    async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let _core = self.cores.acquire().await?;
        Ok(tokio::task::spawn_blocking(work).await?)
    }

    /// Whether the client was counted, or `None` if it was one that left.
    pub async fn run_session(self: Arc<Self>) -> Result<Option<bool>> {
        let mut link = Link {
            http: covey_sdk::http_client(&self.server)?,
            task: self.server.join(&format!("v1/tasks/{TASK}/"))?,
            ticket: Ticket::random(&mut UnwrapErr(SysRng)),
            cohort: None,
        };
        let (secrets, terms, roster, encoding) = self.join(&mut link).await?;
        let sizing = roster.sizing;
        let script = (lock(&self.scripts).entry(terms.cohort))
            .or_insert_with(|| Arc::new(Script::new(sizing)))
            .clone();
        let leaves = script.leavers.contains(&(roster.id as usize));

        let share =
            move || secrets.share(&terms, &roster, &Policy::default(), &mut UnwrapErr(SysRng));
        let (shared, shares) = self.compute(share).await??;
        link.post(&Request::Share(shares)).await?;
        let Reply::Inbox(inbox) = link.poll(Step::Share).await? else { bail!("no shares came") };
        if leaves {
            Link { cohort: None, ..link }.post(&Request::Leave { diverged: false }).await?;
            return Ok(None);
        }

        let held = self.held_uploads.acquire().await?;
        let (clients, ticket) = (self.clone(), link.ticket);
        let mask = move || {
            let masking = shared.mask(&inbox, clients.input(encoding, sizing.clients()))?;
            let (uploaded, masked) =
                masking.finish_by(|input, masks| Kernels::best().apply_masks(input, masks));
            anyhow::Ok((uploaded, Request::Upload(masked.as_bytes()).encode(&ticket)))
        };
        let (uploaded, body) = self.compute(mask).await??;
        *lock(&self.upload_bytes) = body.len();
        if self.at_once {
            script.all_masked.wait().await;
        }
        link.send("upload", body.into()).await?;
        drop(held);

        let Reply::Dropouts(dropped) = link.poll(Step::Upload).await? else {
            bail!("no dropout list came")
        };
        link.post(&Request::Unmask(uploaded.unmask(&dropped)?)).await?;
        script.all_revealed.wait().await;
        self.unmasking.notify_one();
        let outcome = link.poll(Step::Unmask).await?;
        Ok(Some(matches!(outcome, Reply::Outcome(Outcome::Committed { counted: true, .. }))))
    }

    async fn join(&self, link: &mut Link) -> Result<(Advertised, Terms, Roster, Encoding)> {
        loop {
            link.cohort = None;
            let Reply::Plan(plan) = link.post(&Request::CheckIn { schema: None }).await? else {
                bail!("a client was not admitted");
            };
            let (secrets, advert) =
                self.compute(|| Advertised::new(&mut UnwrapErr(SysRng))).await?;
            let (model, advert) = (plan.model, Box::new(advert));
            let advertise = Request::Advertise { version: model.version, advert };
            let Reply::Joined { cohort, .. } = link.post(&advertise).await? else {
                bail!("a client could not join");
            };
            link.cohort = Some(cohort);
            let binding = |encoding: Encoding| {
                encoding.binding(TASK, model.version, model.graph, model.content())
            };
            match link.poll(Step::Advertise).await {
                Ok(Reply::Roster(roster, Some(encoding))) => {
                    let terms =
                        Terms { cohort, binding: binding(encoding), layout: encoding.layout() };
                    return Ok((secrets, terms, roster, encoding));
                }
                // It was between two polls for too long when its cohort sealed.
                Err(error) if error.is::<Late>() => {}
                other => return Err(other.err().unwrap_or_else(|| anyhow!("no roster came"))),
            }
        }
    }

    /// Random values up to the bound, which are also added to the plain sum.
    fn input(&self, encoding: Encoding, clients: u32) -> Vector {
        let note = |key, values: &[i64]| lock(&self.plain_rows).add(key, values);
        if let Some(rows) = self.table.input(encoding, note) {
            return rows;
        }
        let layout = encoding.layout();
        let [start, stride]: [u64; 2] = UnwrapErr(SysRng).random();
        let bound = layout.width.bound(clients);
        let value = |i: usize| {
            let word = start.wrapping_add(stride.wrapping_mul(i as u64)) >> 32;
            ((word * (2 * bound as u64 + 1)) >> 32) as i64 - bound
        };
        accumulate(&mut lock(&self.plain_sum), (0..layout.values).map(value));
        // Any positive weight lets the round commit.
        Vector::new(layout, (0..layout.values).map(value), &[i32::MAX.into()])
    }
}

/// One client's connection. Nothing is retried, so no failure hides in the figures.
struct Link {
    http: reqwest::Client,
    task: Url,
    ticket: Ticket,
    cohort: Option<CohortId>,
}

impl Link {
    async fn send(&self, route: &str, body: Bytes) -> Result<Reply> {
        let cohort = self.cohort.map(|id| format!("cohorts/{id}/")).unwrap_or_default();
        let response = self.http.post(self.task.join(&(cohort + route))?).body(body).send().await?;
        let (status, bytes) = (response.status(), response.bytes().await?);
        if status.is_success() {
            return Ok(Reply::decode(&bytes)?);
        }
        let refusal: serde_json::Value = serde_json::from_slice(&bytes)?;
        ensure!(refusal["code"] != Code::Late.as_str(), Late);
        bail!("the server refused {route}: {}", refusal["message"])
    }

    async fn post(&self, request: &Request<'_>) -> Result<Reply> {
        self.send(request.route(), request.encode(&self.ticket).into()).await
    }

    async fn poll(&self, step: Step) -> Result<Reply> {
        loop {
            match self.post(&Request::Poll(step)).await? {
                Reply::Pending { .. } => {}
                Reply::Outcome(Outcome::Aborted { cause }) => bail!("a cohort aborted: {cause}"),
                reply => return Ok(reply),
            }
        }
    }
}
