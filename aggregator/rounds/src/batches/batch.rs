//! One unfinished batch at its task's host: how full it is, and when it is to close.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use covey_shared::batch::Kind;

use super::retry::Retry;
use super::spec::BatchSpec;

/// When a batch of training fills, clients are held for up to this long, so that the next batch
/// trains on the version that this one makes.
pub const COMMIT_WAIT: Duration = Duration::from_secs(2);
/// Reports gather for this long before they go to the helper, unless they fill their batch.
const VERIFY_DELAY: Duration = Duration::from_secs(1);
/// Many visitors leave before they have trained, but hardly this many in a row.
const MOST_UNANSWERED: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchStage {
    Open,
    /// It takes no reports, and may have been released.
    Closed,
    /// Its sum is in the store, and waits to be committed.
    Summed,
}

/// What the store has of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchCounts {
    /// Those that it holds, verified or not.
    pub reports: u32,
    pub unverified: u32,
    /// Those that it has dropped.
    pub rejected: u32,
    /// Of its first report.
    pub age: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fill {
    Short,
    /// It is full if the offers that are out all lead to reports.
    Offered,
    Full,
}

/// What the task wants of a batch just now.
pub struct Goal {
    /// The reports with which it closes.
    pub reports: u32,
    /// Whether the fewest that its terms allow will do, after the round's deadline.
    pub has_deadline: bool,
    /// Why it must close with what it has.
    pub end: Option<&'static str>,
}

pub struct Batch {
    pub spec: Arc<BatchSpec>,
    pub stage: BatchStage,
    pub counts: BatchCounts,
    pub goal: Goal,
    /// With since when.
    pub fill: (Fill, Duration),
    /// When each of the offers that are out lapses, in order. A report does not say which offer it
    /// follows, so it ends the oldest, and no wait is ever too short.
    offers: VecDeque<Duration>,
    /// An earlier host's offers may be out until then.
    unknown_until: Duration,
    /// When this host first knew it to have a report, and how old that report was then.
    began: Option<(Duration, Duration)>,
    /// Since when it has had what it needs to close.
    due: Option<Duration>,
    unverified_since: Option<Duration>,
    /// How many clients have been given its plan since its last offer, and when the first was.
    unanswered: Option<(u32, Duration)>,
    /// Whether to ask the helper if it still has the batch.
    pub is_in_doubt: bool,
    /// Why it can never be summed.
    pub failure: Option<String>,
    pub retry: Retry,
}

impl Batch {
    pub fn new(spec: BatchSpec, now: Duration) -> Self {
        Self {
            goal: Goal { reports: spec.signed.terms.max_reports, has_deadline: false, end: None },
            spec: Arc::new(spec),
            stage: BatchStage::Open,
            counts: BatchCounts::default(),
            fill: (Fill::Short, now),
            offers: VecDeque::new(),
            unknown_until: Duration::ZERO,
            began: None,
            due: None,
            unverified_since: None,
            unanswered: None,
            is_in_doubt: false,
            failure: None,
            retry: Retry::default(),
        }
    }

    /// One that an earlier host may have offered, when an offer `lasts` so long.
    pub fn resumed(spec: BatchSpec, stage: BatchStage, lasts: Duration, now: Duration) -> Self {
        Self { stage, unknown_until: now + lasts, is_in_doubt: true, ..Self::new(spec, now) }
    }

    pub fn is_of(&self, origin: &str, kind: Kind) -> bool {
        self.spec.accepts.kind == kind && self.spec.signed.terms.origin == origin
    }

    /// The time since its first report.
    pub fn age(&self, now: Duration) -> Duration {
        self.began.map_or(Duration::ZERO, |(since, age)| age + now.saturating_sub(since))
    }

    /// Otherwise it is a spare, which can be dropped.
    pub fn is_used(&self) -> bool {
        self.expected() > 0
    }

    fn expected(&self) -> u32 {
        self.counts.reports + self.offers.len() as u32
    }

    /// Whether it needs more reports than it has been promised.
    pub fn is_short(&self) -> bool {
        self.is_filling() && self.expected() < self.goal.reports
    }

    pub fn is_filling(&self) -> bool {
        self.stage == BatchStage::Open && self.failure.is_none() && self.due.is_none()
    }

    /// Whether a report that it does not need would still count. Offers that never upload must not
    /// keep it open, so it takes none once it has been due for half of the time that an offer `lasts`.
    pub fn can_take_more(&self, now: Duration, lasts: Duration) -> bool {
        let is_open = self.stage == BatchStage::Open && self.failure.is_none();
        is_open
            && self.goal.end.is_none()
            && self.due.is_none_or(|since| now < since + lasts / 2)
            && self.expected() < self.spec.signed.terms.max_reports
    }

    /// Whether it has only just filled, so that its commit may be a moment away.
    pub fn has_just_filled(&self, now: Duration) -> bool {
        self.fill.0 != Fill::Short && now < self.fill.1 + COMMIT_WAIT && self.retry.fault.is_none()
    }

    pub fn note_plan(&mut self, now: Duration) {
        let (count, _) = self.unanswered.get_or_insert((0, now));
        *count = count.saturating_add(1);
    }

    /// Whether those who get its plan do not come back for it, within the round's `deadline`. Their
    /// pages may pin another key by now, or their training may diverge.
    pub fn is_unanswered(&self, deadline: Duration, now: Duration) -> bool {
        self.unanswered
            .is_some_and(|(count, since)| count >= MOST_UNANSWERED && now >= since + deadline)
    }

    pub fn note_offer(&mut self, lapses: Duration) {
        self.unanswered = None;
        self.offers.push_back(lapses);
    }

    /// Returns how many reports have come since the last counts.
    pub fn note_counts(&mut self, counts: BatchCounts, now: Duration) -> u32 {
        let all = |counts: BatchCounts| counts.reports + counts.rejected;
        let arrived = all(counts).saturating_sub(all(self.counts));
        self.offers.drain(..self.offers.len().min(arrived as usize));
        self.counts = counts;
        self.began = (counts.reports > 0).then(|| self.began.unwrap_or((now, counts.age)));
        self.unverified_since =
            (counts.unverified > 0).then(|| self.unverified_since.unwrap_or(now));
        arrived
    }

    /// Lets time pass. `deadline` is the round's.
    pub fn update(&mut self, goal: Goal, deadline: Duration, now: Duration) {
        self.offers.drain(..self.offers.partition_point(|&lapses| lapses <= now));
        let verified = self.counts.reports.saturating_sub(self.counts.unverified);
        let is_overdue = goal.has_deadline && self.age(now) >= deadline;
        let needed = if is_overdue { self.spec.signed.terms.min_reports } else { goal.reports };
        self.due = (goal.end.is_some() || verified >= needed).then(|| self.due.unwrap_or(now));
        self.goal = goal;
        let fill = if !self.is_filling() || self.counts.reports >= self.goal.reports {
            Fill::Full
        } else if self.is_short() {
            Fill::Short
        } else {
            Fill::Offered
        };
        if fill != self.fill.0 {
            self.fill = (fill, now);
        }
    }

    /// Whether no more reports are to be expected.
    pub fn is_quiet(&self, now: Duration) -> bool {
        let is_at_capacity = self.counts.reports >= self.spec.signed.terms.max_reports;
        is_at_capacity || self.offers.is_empty() && now >= self.unknown_until
    }

    pub fn is_due(&self) -> bool {
        self.due.is_some()
    }

    pub fn needs_verifying(&self, now: Duration) -> bool {
        let has_waited = |since| now >= since + VERIFY_DELAY || self.fill.0 == Fill::Full;
        self.is_in_doubt || self.unverified_since.is_some_and(has_waited)
    }

    /// The times at which something about it changes by itself. `deadline` is the round's.
    pub fn timers(&self, deadline: Duration) -> impl Iterator<Item = Duration> {
        let timers = [
            self.offers.front().copied(),
            (self.fill.0 != Fill::Short).then_some(self.fill.1 + COMMIT_WAIT),
            self.began.map(|(since, age)| since + deadline.saturating_sub(age)),
            self.unverified_since.map(|since| since + VERIFY_DELAY),
        ];
        timers.into_iter().flatten().chain([self.unknown_until])
    }
}
