//! Plays the timeline's rounds with real clients, and prints a line for each.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use covey_engine::Backend;
use covey_rounds::record::RoundRecord;
use covey_sdk::SharedModel;
use covey_shared::secagg::Fraction;
use covey_shared::task::Task;
use covey_store::{Page, Store};
use futures_util::future::try_join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use serde::Serialize;

use super::machine::{Machine, Share, visitors_online};
use super::population::Population;
use super::score::Score;
use super::session::{Session, SessionSetup, has_diverged};
use super::timeline::{Timeline, Turn};
use crate::output::Output;

const ATTEMPTS: u32 = 5;
/// How often the store is asked whether a batch has made its version.
const POLL: Duration = Duration::from_millis(10);

#[derive(Serialize)]
struct Line {
    #[serde(flatten)]
    record: RoundRecord,
    #[serde(flatten)]
    score: Score,
    /// In the timeline's seconds.
    elapsed: f64,
    discarded: usize,
}

pub struct Simulation {
    pub task: Task,
    pub machine: Arc<Machine>,
    pub store: Store,
    pub rescales: Arc<AtomicU32>,
    pub population: Arc<Population>,
    pub timeline: Timeline,
    pub dropout: Fraction,
    /// Every so many rounds, one client's features are multiplied by this.
    pub outlier: Option<(NonZeroU32, f32)>,
    pub rng: StdRng,
    /// The last that was printed, or 0.
    pub last_round: u32,
}

/// The sessions that have begun and not ended, by client.
type Sessions = HashMap<usize, Session>;

impl Simulation {
    pub async fn run(&mut self) -> Result<()> {
        let (name, rounds) = (self.task.name.clone(), self.task.rounds);
        let template =
            if rounds.is_some() { "{bar:30} round {pos}/{len} {msg}" } else { "round {pos} {msg}" };
        let bar = ProgressBar::new(rounds.unwrap_or(0).into())
            .with_style(ProgressStyle::with_template(template)?);
        let (reader, mut sessions) = (Share::of(&self.machine).connect()?, Sessions::new());
        for round in 1..=rounds.unwrap_or(u32::MAX) {
            if self.task.helper.is_some() && !self.timeline.can_fill() {
                if rounds.is_some() {
                    tracing::warn!(
                        "too few visitors have a participation left for round {round}; raise --clients"
                    );
                }
                break;
            }
            let committed = self.commit(round, &mut sessions).await;
            let (record, discarded) = committed.with_context(|| format!("round {round}"))?;
            let mut model =
                SharedModel::download(&reader, Backend::Cpu, &name, Some(round), None).await?;
            let is_not_finite = |error: &covey_model::Error| error.code() == "diverged";
            let score = match self.population.score(&reader, &name, &mut model).await {
                // A version whose predictions are not finite has no score.
                Err(error) if error.downcast_ref().is_some_and(is_not_finite) => Default::default(),
                score => score?,
            };
            if let Some(accuracy) = score.test_accuracy {
                bar.set_message(format!("test accuracy {:.2}%", accuracy * 100.0));
            }
            let elapsed = self.timeline.now().as_millis() as f64 / 1e3;
            let line = Line { record, score, elapsed, discarded };
            bar.suspend(|| Output::JSON.print(&line, String::new))?;
            self.last_round = round;
            bar.inc(1);
        }
        bar.finish();
        Ok(())
    }

    /// Also gives the number of clients whose work was thrown away.
    async fn commit(
        &mut self,
        round: u32,
        sessions: &mut Sessions,
    ) -> Result<(RoundRecord, usize)> {
        let mut discarded = 0;
        for _ in 0..ATTEMPTS {
            let turn = self.timeline.turn(round, &mut self.rng).context(
                "too few clients have any of their `privacy.max_participations` left to fill it",
            )?;
            discarded += turn.discard.len();
            match self.task.helper {
                Some(_) => self.visit(round, turn.join).await?,
                None => self.play(round, turn, sessions).await?,
            }
            if let Some(record) = self.record(round).await? {
                return Ok((record, discarded));
            }
        }
        bail!("the updates did not fit the encoding and its bounds in {ATTEMPTS} attempts")
    }

    async fn record(&self, round: u32) -> Result<Option<RoundRecord>> {
        let latest = Page { run: Some(1), after: None, limit: 1 };
        let latest = self.store.rounds(&self.task.name, latest).await?.pop();
        Ok(latest.map(|last| last.record).filter(|last| last.round >= round))
    }

    /// What the features of one client of this round are multiplied by.
    fn outlier_scale(&self, round: u32) -> f32 {
        self.outlier.filter(|&(every, _)| round % every == 0).map_or(1.0, |(_, scale)| scale)
    }

    /// With a helper, the round's clients come a few at a time, and each is gone after its upload.
    /// Returns once their batch has made a version, or has failed to.
    async fn visit(&mut self, round: u32, mut visitors: Vec<usize>) -> Result<()> {
        let (whole, mut next) = (visitors.len(), 0);
        self.await_plan(round - 1, visitors[0]).await?;
        let failures = self.store.failures(&self.task.name, 1).await?.len();
        let mut online = FuturesUnordered::new();
        loop {
            while next < visitors.len() && online.len() < visitors_online() {
                let scale = if next + 1 == whole { self.outlier_scale(round) } else { 1.0 };
                online.push(self.begin(visitors[next]).finish(scale, |_, _| false));
                next += 1;
            }
            let Some(result) = online.next().await else { break };
            let Err(error) = result else { continue };
            // In an exact sum a client that diverges uploads nothing, and the batch waits for another.
            let idle = (0..self.population.len()).filter(|client| !visitors.contains(client));
            let is_rare = has_diverged(&error) && visitors.len() < 2 * whole;
            visitors.push(idle.choose(&mut self.rng).filter(|_| is_rare).ok_or(error)?);
        }
        while self.record(round).await?.is_none() {
            let all = self.store.failures(&self.task.name, 1).await?;
            if let Some(failure) = all.get(failures) {
                tracing::warn!(round, cause = failure.cause, "a batch made no version");
                break;
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// The server opens the batch for a new version a moment after it has committed that version.
    /// Whoever came in between would train on the one before, and no seed could say who that is.
    async fn await_plan(&self, version: u32, client: usize) -> Result<()> {
        loop {
            let mut session = self.session(client, 0);
            let is_latest = session.admitted().await? >= version;
            session.abandon().await?;
            if is_latest {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn begin(&mut self, index: usize) -> Session {
        let shuffle_seed = self.rng.random();
        self.session(index, shuffle_seed)
    }

    fn session(&self, index: usize, shuffle_seed: u64) -> Session {
        Session::begin(SessionSetup {
            machine: self.machine.clone(),
            task: self.task.name.clone(),
            schema: self.task.data.schema.clone(),
            shuffle_seed,
            population: self.population.clone(),
            index,
            rescales: self.rescales.clone(),
        })
    }

    async fn play(
        &mut self,
        round: u32,
        Turn { begin, discard, mut join }: Turn,
        sessions: &mut Sessions,
    ) -> Result<()> {
        for index in begin {
            sessions.insert(index, self.begin(index));
        }
        try_join_all(sessions.values_mut().map(Session::admitted)).await?;
        let mut take =
            |client: &usize| sessions.remove(client).expect("a client begins before it ends");
        try_join_all(discard.iter().map(|client| take(client).abandon())).await?;

        // Rounded at random, so that the share is right on average.
        let (dropout, jitter) = (self.dropout, self.rng.random_range(0..1000));
        let whole = self.task.round.clients;
        // The order of `join` is that of speed, which must not decide who leaves.
        let positions = rand::seq::index::sample(&mut self.rng, join.len(), join.len());
        let finish = async |session: Session, position: usize, scale| {
            let leaves = move |joined, needed| {
                // The seed cannot say who meets whom in a round of several cohorts.
                let position = if needed == whole { position as u32 + 1 } else { joined };
                position <= (dropout.floor_of(needed * 1000) + jitter) / 1000
            };
            (position, session.finish(scale, leaves).await)
        };
        // The outlier has the last position, and so never drops out.
        let outlier = self.outlier_scale(round);
        let scale = |position| if position + 1 == join.len() { outlier } else { 1.0 };
        let mut running: FuturesUnordered<_> = (join.iter().zip(positions))
            .map(|(client, position)| finish(take(client), position, scale(position)))
            .collect();
        while let Some((position, result)) = running.next().await {
            let Err(error) = result else { continue };
            // A client that diverges leaves, and an idle one takes its place, as on a real server.
            let is_idle = |client: &usize| !join.contains(client) && !sessions.contains_key(client);
            let idle = (0..self.population.len()).filter(is_idle).choose(&mut self.rng);
            let is_rare = has_diverged(&error) && join.len() < 2 * whole as usize;
            let client = idle.filter(|_| is_rare).ok_or(error)?;
            join.push(client);
            running.push(finish(self.begin(client), position, 1.0));
        }
        Ok(())
    }
}
