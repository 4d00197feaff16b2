//! Lets a client in to score a version, unless it has counted for that version before.

use std::sync::MutexGuard;
use std::time::Duration;

use covey_engine::Graph;
use covey_rounds::statistics::need_model;
use covey_rounds::{Who, Workload, Workloads, check_schema};
use covey_shared::evaluation::{DedupTag, Scoring};
use covey_shared::wire::Reply;
use covey_shared::{Code, Digest, ModelInfo, Refusal, Ticket};
use covey_store::Participation;

use super::check_in::barred;
use super::{Coordinator, TokenSubject};
use crate::hold::lock;

/// A check-in to evaluate or to report, and whom its token names.
pub struct Application<'a> {
    pub schema: Option<&'a str>,
    pub version: Option<u32>,
    pub dedup_tag: Option<DedupTag>,
    pub subject: Option<&'a TokenSubject>,
}

impl Coordinator {
    pub fn workloads(&self) -> MutexGuard<'_, Workloads> {
        lock(&self.workloads)
    }

    /// Applies a request to the gathering of evaluators and reporters, with the time.
    pub fn apply_to_workloads<T>(&self, request: impl FnOnce(&mut Workloads, Duration) -> T) -> T {
        let result = request(&mut self.workloads(), self.epoch.elapsed());
        self.wake_up.notify_one();
        result
    }

    pub(super) fn latest_version(&self) -> u32 {
        lock(&self.latest).head.version
    }

    pub async fn evaluate(
        &self,
        ticket: &Ticket,
        application: Application<'_>,
    ) -> Result<Reply, Refusal> {
        let task = &self.stored.task;
        need_model(task)?;
        let off =
            || Code::NoEvaluation.because(format!("task {:?} has no [evaluate] table", task.name));
        let bins = task.evaluate.as_ref().ok_or_else(off)?.bins;
        check_schema(task, application.schema)?;
        if self.cluster.is_leaving() {
            return Err(Code::Unavailable.because("the server is stopping"));
        }
        if application.version.is_none() && !self.workloads().knows(ticket) {
            let runs = self.cluster.store.runs(&task.name).await?;
            self.workloads().note_published(runs.published_for(task.data.schema.as_deref()));
        }
        let (wanted, latest) = (application.version, self.latest_version());
        let reply =
            match self.apply_to_workloads(|all, now| all.admit(ticket, wanted, latest, now))? {
                Some(version) => self.answer(ticket, version, bins, application).await,
                None => Ok(self.rounds().subject_is_busy()),
            };
        if !matches!(reply, Ok(Reply::Plan(_))) {
            self.workloads().leave(ticket);
        }
        reply
    }

    async fn answer(
        &self,
        ticket: &Ticket,
        version: u32,
        bins: u32,
        Application { version: wanted, dedup_tag, subject, .. }: Application<'_>,
    ) -> Result<Reply, Refusal> {
        let come_back = || Ok(self.rounds().subject_is_busy());
        let is_new = !self.workloads().is_cleared(ticket);
        if let Some(dedup_tag) =
            dedup_tag.filter(|dedup_tag| is_new && dedup_tag.version == version)
        {
            if let Some(subject) = subject.map(|subject| self.name_of(subject))
                && self.cluster.store.subject(self.stored.name(), subject).await?.is_barred
            {
                return Ok(barred(version));
            }
            let name = |TokenSubject(name): &TokenSubject| {
                self.in_version("covey evaluator", version, name.as_bytes())
            };
            let who = Who { dedup_tag: self.device(dedup_tag), subject: subject.map(name) };
            if let Some(reply) = self.vet(ticket, version, who, "already-evaluated").await? {
                return Ok(reply);
            }
            self.workloads().clear(ticket);
        }
        if is_new || self.workloads().plan(version).is_none() {
            let schema = self.stored.task.data.schema.as_deref();
            let (store, downloads) = (&self.cluster.store, &self.cluster.downloads);
            let model = match downloads.served(store, &self.stored, Some(version), schema).await {
                // Its weights were removed while others gathered for it.
                Err(refusal) if wanted.is_none() && refusal.code == Code::UnknownVersion => {
                    self.workloads().stop_following();
                    return come_back();
                }
                head => head?.model_info(),
            };
            let scoring = self.scoring(&model, bins).await?;
            self.workloads().open(version, Workload::Scores(model, scoring));
        }
        let plan = self.workloads().plan(version);
        plan.map_or_else(come_back, |plan| Ok(Reply::Plan(Box::new(plan))))
    }

    fn in_version(&self, label: &str, version: u32, name: &[u8]) -> Digest {
        Digest::of_parts(label, &[self.stored.id.as_bytes(), &version.to_le_bytes(), name])
    }

    pub(super) fn device(&self, dedup_tag: DedupTag) -> Digest {
        self.in_version("covey device", dedup_tag.version, &dedup_tag.digest.0)
    }

    /// The reply for a client that already has a place or is a member, or that has `counted`.
    pub(super) async fn vet(
        &self,
        ticket: &Ticket,
        version: u32,
        who: Who,
        counted: &str,
    ) -> Result<Option<Reply>, Refusal> {
        let reserved = self.workloads().reserve(ticket, who);
        let participation = match reserved {
            Some(who) => self.cluster.store.participation(self.stored.name(), who, version).await?,
            None => Participation::Member,
        };
        Ok(match participation {
            Participation::Free => None,
            Participation::Member => Some(self.rounds().subject_is_busy()),
            Participation::Counted => Some(Reply::Closed { reason: counted.into(), version }),
        })
    }

    /// Versions mostly share a graph, so the last answer is kept.
    async fn scoring(&self, model: &ModelInfo, bins: u32) -> Result<Scoring, Refusal> {
        let mut last = self.last_scoring.lock().await;
        if let Some((_, scoring)) = last.filter(|(graph, _)| *graph == model.graph) {
            return Ok(scoring);
        }
        let graph_blob = self.cluster.store.blob(self.stored.name(), model.graph).await?;
        let task = self.stored.task.clone();
        let work = tokio::task::spawn_blocking(move || {
            let options = covey_model::fit_options(&task.train, 0)?;
            covey_model::scoring(&Graph::from_bytes(&graph_blob.bytes)?, &options, bins)
        });
        let scoring = work.await.expect("reading a graph does not panic").map_err(|error| {
            let version = model.version;
            Code::NoEvaluation
                .because(format!("the task's loss does not fit version {version}: {error}"))
        })?;
        Ok(last.insert((model.graph, scoring)).1)
    }
}
