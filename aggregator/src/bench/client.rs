//! The clients of `covey bench`. They are real ones, with inputs that fill the whole ring, on a
//! platform that shares out this machine's cores and memory among them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use covey_client::platform::{Incoming, Outgoing, SendError, System};
use covey_client::{
    AbortHandle, Boxed, Client, ClientOptions, Destination, Error, Platform, Progress,
    SessionOptions, lock,
};
use covey_shared::CohortId;
use covey_shared::encoding::Encoding;
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Agreements, Kernels, Masked, SharedSecret};
use covey_shared::vector::{Layout, Vector};
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use rand::seq::index;
use rand::{RngExt, SeedableRng};
use reqwest::Url;
use tokio::sync::{Barrier, Notify, OwnedSemaphorePermit, Semaphore};

use super::job::sending;
use super::table;
use super::totals::Totals;

pub const TASK: &str = "bench";
/// Up to this much in all, a cohort's uploads are made first and then sent at the same moment. Past
/// it, this much is under way at a time.
const HELD_BYTES: usize = 4 << 30;
/// The clients share a few cores and always answer in the end, so nothing should time out.
const PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);

/// What a cohort's clients share here, and could not in life.
struct Script {
    /// By the order in which they learn of the cohort.
    leavers: Vec<usize>,
    arrived: AtomicUsize,
    all_masked: Barrier,
    all_revealed: Barrier,
}

impl Script {
    fn new(clients: usize, staying: usize) -> Self {
        let rng = &mut StdRng::from_rng(&mut UnwrapErr(SysRng));
        let leavers = index::sample(rng, clients, clients - staying).into_vec();
        Self {
            leavers,
            arrived: 0.into(),
            all_masked: Barrier::new(staying),
            all_revealed: Barrier::new(staying),
        }
    }
}

pub struct BenchClients {
    server: Url,
    scripts: Mutex<HashMap<CohortId, Arc<Script>>>,
    table: table::Args,
    /// The sum of the inputs, made without masks.
    pub plain: Mutex<Totals>,
    pub upload_bytes: OnceLock<usize>,
    /// More threads than cores would only starve those that carry the messages.
    cores: Semaphore,
    at_once: bool,
    held_uploads: Arc<Semaphore>,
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
            table,
            plain: Mutex::new(Totals::new(length)),
            upload_bytes: OnceLock::new(),
            cores: Semaphore::new(rayon::current_num_threads()),
            at_once: clients as usize <= fitting,
            held_uploads: Semaphore::new(fitting).into(),
            unmasking: Notify::new(),
        }
    }

    async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let _core = self.cores.acquire().await;
        tokio::task::spawn_blocking(work).await.expect("a client's arithmetic does not panic")
    }

    /// Whether the client was counted, or `None` if it was one that left.
    pub async fn run_session(self: Arc<Self>) -> Result<Option<bool>> {
        let (stop, registration) = AbortHandle::new_pair();
        let own = Arc::new(BenchClient {
            system: System::new(self.server.as_str())?,
            all: self.clone(),
            stop,
            script: OnceLock::new(),
            held: Mutex::default(),
            failure: OnceLock::new(),
        });
        let policy = PolicyOptions { allow_tables: true, ..PolicyOptions::default() };
        let options = ClientOptions { token: None, policy };
        let client = Client::on(own.clone(), self.server.as_str(), options)?;
        let on_progress = |progress| {
            // An earlier miss is that of a client that was between two polls when its cohort sealed.
            if let (Progress::Missed { cause }, Some(_)) = (progress, own.script.get()) {
                own.fail(format!("a cohort aborted: {cause}"));
            }
        };
        let member = own.clone();
        let job = sending(move |to, encoding| member_input(member.clone(), to, encoding));
        let options = SessionOptions { leave_timeout: PATIENCE, ..SessionOptions::default() };
        match (client.run(TASK, job, &options, registration, on_progress).await, own.failure.get())
        {
            (_, Some(failure)) => bail!("{failure}"),
            (Err(Error::Aborted), None) => Ok(None),
            (result, None) => Ok(Some(result?.rounds == 1)),
        }
    }

    /// Random values up to the bound, which are also added to the plain sum.
    fn input(&self, encoding: Encoding, clients: u32) -> Vector {
        let note = |key, values: &[i64]| lock(&self.plain).add_row(key, values);
        if let Some(rows) = self.table.input(encoding, note) {
            return rows;
        }
        random_input(encoding.layout(), clients, &self.plain)
    }
}

/// Values up to what each of `clients` may send, which are also added to the `plain` sum.
pub fn random_input(layout: Layout, clients: u32, plain: &Mutex<Totals>) -> Vector {
    let [start, stride]: [u64; 2] = UnwrapErr(SysRng).random();
    // Each value is drawn from 32 bits.
    let bound = layout.width.bound(clients).min(i32::MAX.into());
    let value = |i: usize| {
        let word = start.wrapping_add(stride.wrapping_mul(i as u64)) >> 32;
        ((word * (2 * bound as u64 + 1)) >> 32) as i64 - bound
    };
    lock(plain).add((0..layout.values).map(value));
    // Any positive weight lets the round commit.
    Vector::new(layout, (0..layout.values).map(value), &[i32::MAX.into()])
}

/// One client's platform.
struct BenchClient {
    all: Arc<BenchClients>,
    system: System,
    stop: AbortHandle,
    /// That of its cohort, once that is sealed.
    script: OnceLock<Arc<Script>>,
    /// Its part of [`HELD_BYTES`], from making its input until that is sent.
    held: Mutex<Option<OwnedSemaphorePermit>>,
    failure: OnceLock<String>,
}

impl BenchClient {
    /// Stops the session before it tries again, so that no failure hides in the figures.
    fn fail(&self, cause: String) {
        self.failure.get_or_init(|| cause);
        self.stop.abort();
    }
}

impl Platform for BenchClient {
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>> {
        Box::pin(async move {
            let route = request.url.path().rsplit('/').next().unwrap_or_default().to_owned();
            if let ("upload", Some(script), Some(body)) =
                (&*route, self.script.get(), &request.body)
            {
                self.all.upload_bytes.get_or_init(|| body.len());
                if self.all.at_once {
                    script.all_masked.wait().await;
                }
            }
            let answer = self.system.send(Outgoing { timeout: PATIENCE, ..request }).await;
            drop(lock(&self.held).take());
            match (&answer, self.script.get()) {
                (Err(SendError::Network(cause)), _) => {
                    self.fail(format!("{route} failed: {cause}"))
                }
                (Ok(Incoming { status: 408 | 429 | 500.., body, .. }), _) => {
                    self.fail(format!(
                        "the server refused {route}: {}",
                        String::from_utf8_lossy(body)
                    ));
                }
                (_, Some(script)) if route == "unmask" => {
                    script.all_revealed.wait().await;
                    self.all.unmasking.notify_one();
                }
                _ => {}
            }
            answer
        })
    }

    fn sleep(&self, duration: Duration) -> Boxed<'_, ()> {
        self.system.sleep(duration)
    }

    fn agree(&self, agreements: Agreements) -> Boxed<'_, Vec<SharedSecret>> {
        Box::pin(self.all.compute(|| agreements.finish()))
    }

    fn apply_masks(&self, masking: Masking) -> Boxed<'_, Result<(Uploaded, Masked), Error>> {
        let apply =
            || Ok(masking.finish_by(|input, masks| Kernels::best().apply_masks(input, masks)));
        Box::pin(self.all.compute(apply))
    }
}

/// A member's input to its cohort. One that the cohort's script has leave stops in its place.
fn member_input(
    own: Arc<BenchClient>,
    to: Destination<'_>,
    encoding: Encoding,
) -> Boxed<'static, Vector> {
    let Destination { id, clients, fewest, .. } = to;
    let all = own.all.clone();
    let new_script = || Script::new(clients as usize, fewest as usize).into();
    let script = lock(&all.scripts).entry(id).or_insert_with(new_script).clone();
    let script = own.script.get_or_init(|| script);
    let leaves = script.leavers.contains(&script.arrived.fetch_add(1, Ordering::Relaxed));
    Box::pin(async move {
        if leaves {
            own.stop.abort();
            return std::future::pending().await;
        }
        let held = all.held_uploads.clone().acquire_owned().await;
        *lock(&own.held) = held.ok();
        own.all.compute(move || all.input(encoding, clients)).await
    })
}
