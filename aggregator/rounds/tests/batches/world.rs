//! A task's host with a helper, on virtual time. Lists in memory stand in for the store and the
//! helper, and a report is its visitor's number, so a sum shows who is in it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use covey_rounds::{
    BatchCounts, BatchSpec, BatchStage, BatchStart, BatchStep, Call, Event, HelperFault, Host, Now,
    OpeningEvent, Query, Response, RoundBase, Start, StepEvent, StepOutcome,
};
use covey_shared::batch::{BatchId, BatchKey, BatchPublicKey, SigningKey};
use covey_shared::encoding::Scale;
use covey_shared::task::{Calibration, Task};
use covey_shared::weights::Shape;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Digest, ModelInfo, Refusal, Ticket};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub const TICK: Duration = Duration::from_millis(50);
/// The number of a report that does not open.
pub const JUNK: u32 = u32::MAX;

pub struct Row {
    pub spec: BatchSpec,
    stage: BatchStage,
    pub reports: Vec<u32>,
    verified: usize,
    rejected: u32,
}

impl Row {
    fn counts(&self) -> BatchCounts {
        let (reports, unverified) = (self.reports.len(), self.reports.len() - self.verified);
        let (rejected, age) = (self.rejected, Duration::ZERO);
        BatchCounts { reports: reports as u32, unverified: unverified as u32, rejected, age }
    }

    fn verify(&mut self) {
        self.rejected += self.reports.extract_if(.., |report| *report == JUNK).count() as u32;
        self.verified = self.reports.len();
    }
}

pub struct World {
    pub host: Host,
    pub task: Arc<Task>,
    pub time: Duration,
    pub rng: StdRng,
    pub rows: Vec<Row>,
    /// Each sum's newest version or its window, and its visitors.
    pub sums: Vec<(u32, Vec<u32>)>,
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub is_helper_away: bool,
    /// The most ticks that the driver takes for one piece of work.
    pub slowness: u32,
    /// Whether held calls are to be handled again in this tick.
    pub is_woken: bool,
    keys: (SigningKey, BatchPublicKey),
    work: Vec<(Duration, Event)>,
    /// As the real driver does, it advances only then, or after a change.
    deadline: Option<Duration>,
}

pub fn task(settings: &str) -> Arc<Task> {
    let model = if settings.contains("[statistics") { "" } else { "model = \"m\"" };
    let task = Task::from_toml(&format!("name = \"t\"\n{model}\n{settings}")).unwrap();
    Arc::new(task.clone().derive(&shape(&task)).unwrap())
}

fn shape(task: &Task) -> Shape {
    if task.statistics.is_some() { Shape::NONE } else { Shape::flat(10) }
}

fn base(version: u32) -> RoundBase {
    let (blob, weights) = (Digest::of(b"blob"), Digest::of(&version.to_le_bytes()));
    let model =
        ModelInfo { version, graph: blob, weights, data: blob, quantized: false, tables: None };
    RoundBase { model, round: version, scale: Scale::FIRST }
}

fn at(time: Duration) -> Now {
    Now { steady: time, wall: SystemTime::UNIX_EPOCH + time }
}

fn host(task: &Arc<Task>, key: &SigningKey, version: u32, rows: &[Row], time: Duration) -> Host {
    let shape = Arc::new(shape(task));
    let guarantee = Calibration::of(task, &shape).unwrap().map(Calibration::guarantee);
    let batches = rows.iter().map(|row| (row.spec.clone(), row.stage, row.counts())).collect();
    let base = task.statistics.is_none().then(|| base(version));
    let start = BatchStart { shape, key: key.public(), run: 1, base, batches, now: at(time) };
    let rng = StdRng::seed_from_u64(time.as_millis() as u64);
    Host::new("id".into(), task.clone(), guarantee, Start::Batches(start), rng)
}

impl World {
    pub fn new(settings: &str, seed: u64) -> Self {
        let (task, mut rng) = (task(settings), StdRng::seed_from_u64(seed));
        let keys = (SigningKey::random(&mut rng), BatchKey::random(&mut rng).public());
        Self {
            host: host(&task, &keys.0, 0, &[], Duration::ZERO),
            time: Duration::ZERO,
            rows: Vec::new(),
            sums: Vec::new(),
            failures: Vec::new(),
            warnings: Vec::new(),
            is_helper_away: false,
            slowness: 1,
            is_woken: false,
            work: Vec::new(),
            deadline: Some(Duration::ZERO),
            task,
            rng,
            keys,
        }
    }

    /// Another host takes the task up, and the work in progress is dropped.
    pub fn restart(&mut self) {
        self.host = host(&self.task, &self.keys.0, self.sums.len() as u32, &self.rows, self.time);
        (self.work, self.deadline, self.is_woken) = (Vec::new(), Some(self.time), true);
    }

    /// A call that may be held for so long.
    pub fn call(&self, request: &Request<'_>, patience: Duration) -> Call<'static> {
        let bytes = request.encode(&Ticket([0; 32])).leak();
        Call::decode(bytes, request.route(), None, self.time + patience).unwrap()
    }

    /// `None` while it is held.
    pub fn handle(&mut self, call: &mut Call<'_>) -> Option<Result<Reply, Refusal>> {
        self.deadline = Some(self.time);
        loop {
            match self.host.handle(call, at(self.time)) {
                Response::Done(reply) => return Some(reply),
                Response::Hold(_) => return None,
                Response::Read(Query::WindowClosed { .. }) => {
                    call.facts.window_closed = Some(false)
                }
                Response::Read(Query::Declined { .. }) => call.facts.declined = Some(None),
                Response::Read(_) | Response::Moved => panic!("these clients have no names"),
            }
        }
    }

    /// Returns whether the store takes the report.
    pub fn upload(&mut self, id: BatchId, visitor: u32) -> bool {
        let takes = |row: &&mut Row| {
            let has_capacity = row.reports.len() < row.spec.signed.terms.max_reports as usize;
            row.spec.id() == id && row.stage == BatchStage::Open && has_capacity
        };
        let is_stored = self.rows.iter_mut().find(takes).map(|row| row.reports.push(visitor));
        self.recount();
        is_stored.is_some()
    }

    fn recount(&mut self) {
        let batches = self.host.batches.as_mut().unwrap();
        self.rows
            .iter()
            .for_each(|row| batches.note_counts(row.spec.id(), row.counts(), at(self.time)));
        self.deadline = Some(self.time);
    }

    pub fn tick(&mut self) {
        self.time += TICK;
        for (_, event) in Vec::from_iter(self.work.extract_if(.., |(due, _)| *due <= self.time)) {
            self.perform(event);
            self.deadline = Some(self.time);
        }
        if self.deadline.is_some_and(|deadline| deadline <= self.time) {
            for event in self.host.advance(at(self.time)) {
                self.work
                    .push((self.time + TICK * self.rng.random_range(1..=self.slowness), event));
            }
            self.deadline = self.host.deadline(at(self.time));
        }
        self.is_woken = !self.host.take_wake_ups().is_empty();
    }

    fn perform(&mut self, event: Event) {
        let now = at(self.time);
        let helper =
            if self.is_helper_away { Err(HelperFault::Away("away".into())) } else { Ok(()) };
        match event {
            Event::Opening(OpeningEvent::Check(_)) => {
                self.host.batches.as_mut().unwrap().checked(helper, now);
            }
            Event::Opening(OpeningEvent::Open(draft)) => {
                let (origin, terms) = (draft.terms.origin.clone(), draft.terms.clone());
                assert_eq!(terms.validate(), Ok(()));
                let spec =
                    helper.map(|()| draft.with_signature(self.keys.0.sign(terms, self.keys.1)));
                self.rows.extend(spec.iter().map(|spec| Row {
                    spec: serde_json::from_str(&serde_json::to_string(spec).unwrap()).unwrap(),
                    stage: BatchStage::Open,
                    reports: Vec::new(),
                    verified: 0,
                    rejected: 0,
                }));
                self.host.batches.as_mut().unwrap().opened(&origin, spec, now);
            }
            Event::Step(StepEvent { spec, step }) => {
                let outcome = self.step(spec.id(), step, helper).unwrap_or_else(StepOutcome::Fault);
                self.recount();
                self.host.batches.as_mut().unwrap().stepped(spec.id(), outcome, now);
            }
            Event::Warning(warning) => self.warnings.push(warning),
            Event::Diverged => {}
            Event::Sealed(_) | Event::Round(_) => panic!("the task has no cohorts"),
        }
    }

    fn step(
        &mut self,
        id: BatchId,
        step: BatchStep,
        helper: Result<(), HelperFault>,
    ) -> Result<StepOutcome, HelperFault> {
        let index = self.rows.iter().position(|row| row.spec.id() == id).unwrap();
        let row = &mut self.rows[index];
        let outcome = match step {
            BatchStep::Verify => return helper.map(|()| row.verify()).map(|()| StepOutcome::Open),
            BatchStep::Release => {
                row.stage = BatchStage::Closed;
                helper?;
                row.verify();
                if row.counts().reports < row.spec.signed.terms.min_reports {
                    row.stage = BatchStage::Open;
                    return Ok(StepOutcome::Open);
                }
                if row.spec.trains() {
                    row.stage = BatchStage::Summed;
                    return Ok(StepOutcome::Summed);
                }
                self.sums.push((row.spec.accepts.newest, row.reports.clone()));
                StepOutcome::Added
            }
            BatchStep::Commit(..) => {
                assert_eq!(row.stage, BatchStage::Summed);
                self.sums.push((row.spec.accepts.newest, row.reports.clone()));
                self.host.committed(self.sums.len() as u32);
                StepOutcome::Committed(Box::new(base(self.sums.len() as u32)))
            }
            BatchStep::Drop if !row.reports.is_empty() => return Ok(StepOutcome::Open),
            BatchStep::Drop => StepOutcome::Gone,
            BatchStep::Fail(cause) => {
                self.failures.extend((!row.reports.is_empty()).then_some(cause));
                StepOutcome::Gone
            }
        };
        self.rows.remove(index);
        Ok(outcome)
    }
}
