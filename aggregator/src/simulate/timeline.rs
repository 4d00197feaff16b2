//! The model of time: who trains when, and so who is in which round. It reads no clock, so its
//! times are the same on any machine.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

#[derive(clap::Args)]
#[group(id = "timeline")]
pub struct Args {
    /// How many examples the fastest client trains on in a simulated second
    #[arg(long, value_name = "N", default_value_t = 1000.0)]
    speed: f64,
    /// How many times slower the slowest is. The others lie between, evenly on a logarithmic scale
    #[arg(long, value_name = "R", default_value_t = 1.0)]
    speed_spread: f64,
    /// The simulated time from a round's last trained client to its new version
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = humantime::parse_duration)]
    protocol_time: Duration,
    /// Start a synchronous round with as many clients as the server admits, and drop the slowest
    #[arg(long)]
    pub over_select: bool,
}

impl Args {
    /// How long each client trains, from the examples that it goes through.
    pub fn durations(&self, work: &[u64], rng: &mut impl Rng) -> Result<Vec<Duration>> {
        ensure!((1e-3..=1e9).contains(&self.speed), "--speed must be between 0.001 and 1e9");
        ensure!(
            (1.0..=1e4).contains(&self.speed_spread),
            "--speed-spread must be between 1 and 10000"
        );
        ensure!(self.protocol_time.as_secs() < 86_400, "--protocol-time must be under a day");
        let mut ranks: Vec<usize> = (0..work.len()).collect();
        ranks.shuffle(rng);
        let slowness = |rank| self.speed_spread.powf(rank as f64 / (work.len() - 1).max(1) as f64);
        let seconds = |(&work, rank)| (work as f64 * slowness(rank) / self.speed).min(1e9);
        Ok(work.iter().zip(ranks).map(seconds).map(Duration::from_secs_f64).collect())
    }

    pub fn timeline(&self, durations: Vec<Duration>, pace: Pace) -> Timeline {
        Timeline {
            pace,
            protocol: self.protocol_time,
            joined: vec![0; durations.len()],
            idle: (0..durations.len()).collect(),
            durations,
            training: BTreeMap::new(),
            trained: VecDeque::new(),
            started: 0,
            now: Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Pace {
    /// How many trained clients seal a round.
    pub clients: usize,
    /// How many train at once.
    pub at_once: usize,
    /// `None` in synchronous rounds, where nobody starts until the round has ended.
    pub max_staleness: Option<u32>,
    pub max_participations: u32,
}

/// A client that is at work, and the round in which it began.
#[derive(Clone, Copy)]
struct Job {
    client: usize,
    since: u32,
}

/// Who does what in one attempt at a round. A client may begin and then be in either other list.
#[derive(Debug, Default, PartialEq)]
pub struct Turn {
    pub begin: Vec<usize>,
    /// Those whose work is thrown away: too slow for a synchronous round, or too stale.
    pub discard: Vec<usize>,
    pub join: Vec<usize>,
}

pub struct Timeline {
    pace: Pace,
    protocol: Duration,
    durations: Vec<Duration>,
    /// How many rounds each client has joined.
    joined: Vec<u32>,
    idle: Vec<usize>,
    /// By when they finish, and then by when they were started.
    training: BTreeMap<(Duration, u64), Job>,
    trained: VecDeque<Job>,
    started: u64,
    now: Duration,
}

impl Timeline {
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Whether enough clients have a participation left for another synchronous round.
    pub fn can_fill(&self) -> bool {
        self.idle.len() >= self.pace.clients
    }

    /// Goes on to the end of an attempt at `round`. Those who join or are discarded are idle
    /// after that. `None` if too few clients are left.
    pub fn turn(&mut self, round: u32, rng: &mut impl Rng) -> Option<Turn> {
        let Pace { clients, max_staleness, .. } = self.pace;
        let mut turn = Turn::default();
        self.fill(round, &mut turn, rng);
        while turn.join.len() < clients {
            let Some(Job { client, since }) = self.trained.pop_front() else {
                self.advance(round, &mut turn, rng)?;
                continue;
            };
            let is_fresh = round - since <= max_staleness.unwrap_or(0);
            if is_fresh { &mut turn.join } else { &mut turn.discard }.push(client);
        }

        let end = self.now + self.protocol;
        if max_staleness.is_none() {
            turn.discard.extend(std::mem::take(&mut self.training).values().map(|job| job.client));
        }
        while self.training.first_key_value().is_some_and(|(&(time, _), _)| time < end) {
            self.advance(round, &mut turn, rng);
        }
        self.now = end;
        for &client in &turn.join {
            self.joined[client] += 1;
        }
        let may_return = |&&client: &&usize| self.joined[client] < self.pace.max_participations;
        self.idle.extend(turn.join.iter().chain(&turn.discard).filter(may_return));
        Some(turn)
    }

    /// Goes on until the next client has trained. In asynchronous rounds another takes its place.
    fn advance(&mut self, round: u32, turn: &mut Turn, rng: &mut impl Rng) -> Option<()> {
        let ((time, _), job) = self.training.pop_first()?;
        self.now = time;
        self.trained.push_back(job);
        if self.pace.max_staleness.is_some() {
            self.fill(round, turn, rng);
        }
        Some(())
    }

    fn fill(&mut self, round: u32, turn: &mut Turn, rng: &mut impl Rng) {
        while self.training.len() < self.pace.at_once && !self.idle.is_empty() {
            let client = self.idle.swap_remove(rng.random_range(0..self.idle.len()));
            let key = (self.now + self.durations[client], self.started);
            self.training.insert(key, Job { client, since: round });
            self.started += 1;
            turn.begin.push(client);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    const ARGS: Args = Args {
        speed: 100.0,
        speed_spread: 9.0,
        protocol_time: Duration::from_secs(1),
        over_select: false,
    };

    /// For each round: when it ends, who joins and who is discarded.
    fn run(seconds: &[u64], pace: Pace, rounds: u32) -> Vec<(u64, Vec<usize>, Vec<usize>)> {
        let mut timeline =
            ARGS.timeline(seconds.iter().map(|&s| Duration::from_secs(s)).collect(), pace);
        let rng = &mut StdRng::seed_from_u64(0);
        let round = |round| {
            let Turn { join, discard, .. } = timeline.turn(round, rng).unwrap();
            (timeline.now().as_secs(), join, discard)
        };
        (1..=rounds).map(round).collect()
    }

    #[test]
    fn speeds_span_the_spread() {
        let mut durations = ARGS.durations(&[200; 3], &mut StdRng::seed_from_u64(0)).unwrap();
        durations.sort();
        assert_eq!(durations, [2, 6, 18].map(Duration::from_secs));
    }

    #[test]
    fn a_synchronous_round_waits_for_the_slowest_that_it_needs() {
        let all = Pace { clients: 3, at_once: 3, max_staleness: None, max_participations: 9 };
        assert_eq!(run(&[2, 3, 10], all, 2)[1], (22, vec![0, 1, 2], vec![]));
        assert_eq!(run(&[2, 3, 10], Pace { clients: 2, ..all }, 2)[1], (8, vec![0, 1], vec![2]));
    }

    #[test]
    fn nobody_joins_more_often_than_allowed() {
        let pace = Pace { clients: 3, at_once: 3, max_staleness: None, max_participations: 1 };
        let mut timeline = ARGS.timeline(vec![Duration::ZERO; 8], pace);
        let rng = &mut StdRng::seed_from_u64(0);
        let [first, second, third] = [1, 2, 3].map(|round| timeline.turn(round, rng));
        let (first, second) = (first.unwrap().join, second.unwrap().join);
        assert!(first.iter().all(|client| !second.contains(client)) && third.is_none());
    }

    #[test]
    fn a_slow_client_joins_a_later_asynchronous_round_unless_it_is_too_stale() {
        let pace = Pace { clients: 2, at_once: 3, max_staleness: Some(2), max_participations: 9 };
        // The two fast ones start again at 4 and at 8, and the slow one is done at 9.
        assert_eq!(run(&[2, 3, 9], pace, 3)[2], (11, vec![2, 0], vec![]));
        let strict = Pace { max_staleness: Some(1), ..pace };
        assert_eq!(run(&[2, 3, 9], strict, 3)[2], (12, vec![0, 1], vec![2]));
    }
}
