//! Shares out this machine among the simulated clients, so that memory follows its cores.
//!
//! A round's clients all wait for each other, but only a few at a time hold a model or a vector.
//! What the others must keep from one step of the protocol to the next lies in a temporary file.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_client::platform::{Incoming, Outgoing, SendError, System};
use covey_client::{
    Boxed, Client, ClientOptions, Context, Destination, Error, Input, Job, Platform, Tables,
    Trainer, Update, Version, Work, lock,
};
use covey_engine::Backend;
use covey_sdk::Engine;
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::policy::{Offer, PolicyOptions};
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Fraction, MIN_CLIENTS, Mask, Masked};
use covey_shared::vector::Vector;
use covey_shared::weights::{self, Shape};
use covey_shared::wire::{Plan, Reply, Request};
use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A request with more bytes than this is a transfer.
const LARGE_BODY: usize = 64 << 10;
/// A vector goes to its file in pieces of this many bytes.
const PIECE: usize = 1 << 20;

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many of a helper's visitors are at work at once. The server stores their reports in groups.
pub fn visitors_online() -> usize {
    4 * cores()
}

pub struct Machine {
    url: String,
    /// It keeps the model that one client has finished with for the next.
    pub engine: Engine,
    training: Semaphore,
    uploads: Arc<Semaphore>,
    /// A connection keeps the buffers of its largest body, so those that wait carry no transfer.
    messages: System,
    transfers: System,
}

impl Machine {
    pub fn new(url: String, has_helper: bool) -> Result<Self, Error> {
        // While one waits for the server, another has the core.
        let at_once = cores() + 1;
        Ok(Self {
            engine: Engine::new(Backend::Cpu),
            training: Semaphore::new(at_once),
            uploads: Semaphore::new(if has_helper { visitors_online() } else { at_once }).into(),
            messages: System::new(&url)?,
            transfers: System::new(&url)?,
            url,
        })
    }
}

/// One client's platform.
pub struct Share {
    pub machine: Arc<Machine>,
    /// From the reading of its vector until that is sent.
    upload: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Share {
    pub fn of(machine: &Arc<Machine>) -> Arc<Self> {
        Arc::new(Self { machine: machine.clone(), upload: Mutex::default() })
    }

    pub fn connect(self: &Arc<Self>) -> Result<Client, Error> {
        // A simulation may try out settings that a real client's policy would refuse.
        let policy = PolicyOptions {
            min_clients: Some(MIN_CLIENTS),
            min_collusion: Some(Fraction::percent(0)),
            allow_tables: true,
            ..PolicyOptions::default()
        };
        Client::on(self.clone(), &self.machine.url, ClientOptions { token: None, policy })
    }

    /// Trains with a trainer from `make`, once the future that `start` gives for the version of the
    /// first plan has ended and a core is free.
    pub fn train<'a, T: Trainer + 'a>(
        self: &Arc<Self>,
        start: impl FnOnce(u32) -> Boxed<'a, Result<(), Error>> + Send + 'a,
        make: impl FnMut() -> T + Send + 'a,
    ) -> Job<'a> {
        let Job(training) = Job::train(ForOnePlan { make, trainer: None }, None);
        let share = self.clone();
        Job(Box::new(InTurn {
            training,
            share,
            start: Some(Box::new(start)),
            starting: None,
            update: None,
        }))
    }
}

impl Platform for Share {
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>> {
        let Machine { messages, transfers, .. } = &*self.machine;
        let is_transfer = request.body.as_ref().is_none_or(|body| body.len() > LARGE_BODY);
        let upload = lock(&self.upload).take();
        Box::pin(async move {
            let _upload = upload;
            let connections = if is_transfer { transfers } else { messages };
            connections.send(request).await
        })
    }

    fn sleep(&self, duration: Duration) -> Boxed<'_, ()> {
        self.machine.messages.sleep(duration)
    }

    fn apply_masks(&self, masking: Masking) -> Boxed<'_, Result<(Uploaded, Masked), Error>> {
        self.machine.messages.apply_masks(masking)
    }

    fn apply_mask(&self, vector: Vector, mask: Mask) -> Boxed<'_, Result<Vector, Error>> {
        self.machine.messages.apply_mask(vector, mask)
    }
}

type Starting<'a> = Boxed<'a, Result<(), Error>>;

/// A real client's training, which waits for its turn, and keeps its results in files.
struct InTurn<'a> {
    training: Box<dyn Work + 'a>,
    share: Arc<Share>,
    start: Option<Box<dyn FnOnce(u32) -> Starting<'a> + Send + 'a>>,
    /// Kept here, so that it goes on if the plan changes meanwhile.
    starting: Option<Starting<'a>>,
    update: Option<File>,
}

impl InTurn<'_> {
    fn store_update(&mut self) -> io::Result<()> {
        if let Some(values) = self.training.update_mut() {
            let file = self.update.insert(tempfile::tempfile()?);
            file.write_all(&weights::to_bytes(&std::mem::take(values)))?;
        }
        Ok(())
    }

    fn load_update(&mut self) -> io::Result<()> {
        if let Some((mut file, values)) = self.update.take().zip(self.training.update_mut()) {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
            *values = weights::from_bytes(&bytes);
        }
        Ok(())
    }
}

impl Work for InTurn<'_> {
    fn name(&self) -> &'static str {
        self.training.name()
    }

    fn check_in<'a>(
        &self,
        cx: Context<'a>,
        schema: Option<&'a str>,
        planned: Option<u32>,
    ) -> Boxed<'a, Request<'a>> {
        self.training.check_in(cx, schema, planned)
    }

    fn offer(&self, plan: &Plan) -> Offer {
        self.training.offer(plan)
    }

    fn may_count_twice(&self) -> bool {
        self.training.may_count_twice()
    }

    fn prepare<'a>(&'a mut self, cx: Context<'a>, plan: &'a Reply) -> Boxed<'a, Result<(), Error>> {
        Box::pin(async move {
            if let (Some(start), Reply::Plan(plan)) = (self.start.take(), plan) {
                self.starting = Some(start(plan.model.version));
            }
            if let Some(starting) = &mut self.starting {
                starting.await?;
                self.starting = None;
            }
            let share = self.share.clone();
            let _core = share.machine.training.acquire().await;
            self.load_update().map_err(no_room)?;
            // A client remembers the shards of tables that it downloaded, and this one ends here.
            let client = share.connect()?.with_device_state(cx.client.device_state.clone());
            let mut cx = cx;
            cx.client = &client;
            self.training.prepare(cx, plan).await?;
            self.store_update().map_err(no_room)
        })
    }

    fn encode(&mut self, cx: Context<'_>, to: Destination<'_>) -> Result<Input, Error> {
        self.load_update().map_err(no_room)?;
        let input = self.training.encode(cx, to)?;
        let mut vector = input.vector.now_or_never().expect("training has its vector at once");
        let mut file = tempfile::tempfile().map_err(no_room)?;
        let stored = vector.segments(PIECE).try_for_each(|piece| file.write_all(piece.bytes));
        stored.and_then(|()| file.rewind()).map_err(no_room)?;

        let (share, layout) = (self.share.clone(), input.layout);
        let load = async move {
            let turn = share.machine.uploads.clone().acquire_owned().await;
            *lock(&share.upload) = turn.ok();
            let mut vector = Vector::zeros(layout);
            let loaded = vector.segments(PIECE).try_for_each(|piece| file.read_exact(piece.bytes));
            loaded.expect("no other process has the file");
            vector
        };
        Ok(Input { vector: Box::pin(load), ..input })
    }

    fn hidden_failure(&mut self) -> Option<Error> {
        self.training.hidden_failure()
    }
}

fn no_room(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::Storage(format!("cannot keep an update in {} (TMPDIR): {error}", folder.display()))
}

/// Holds a trainer, with its model and its data, only from a version's loading until it is trained.
struct ForOnePlan<F, T> {
    make: F,
    trainer: Option<T>,
}

impl<F: FnMut() -> T + Send, T: Trainer> Trainer for ForOnePlan<F, T> {
    fn load<'a>(
        &'a mut self,
        cx: Context<'a>,
        version: &'a Version,
    ) -> Boxed<'a, Result<Shape, Error>> {
        self.trainer.insert((self.make)()).load(cx, version)
    }

    fn train<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Update, Error>> {
        let mut trainer = self.trainer.take().expect("`load` comes first");
        Box::pin(async move { trainer.train(cx, plan, tables).await })
    }

    fn score<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        scoring: Scoring,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Tally, Error>> {
        let mut trainer = self.trainer.take().expect("`load` comes first");
        Box::pin(async move { trainer.score(cx, plan, scoring, tables).await })
    }
}
