//! What all parts of a schedule share: a virtual clock that runs their tasks on one thread, the
//! seeded generator, and the ledger.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::ledger::Ledger;

/// Tasks are dropped while a failed check unwinds, and some take locks as they go.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Clock {
    now: Duration,
    /// Those for one time fire in the order in which they were set.
    timers: BTreeMap<(Duration, u64), oneshot::Sender<()>>,
    timers_set: u64,
    new_tasks: Vec<BoxFuture<'static, ()>>,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub struct World {
    clock: Mutex<Clock>,
    rng: Mutex<StdRng>,
    ledger: Mutex<Ledger>,
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        let rng = Mutex::new(StdRng::seed_from_u64(seed));
        Arc::new(Self { clock: Mutex::default(), rng, ledger: Mutex::default() })
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub fn rng(&self) -> MutexGuard<'_, StdRng> {
        lock(&self.rng)
    }

    pub fn chance(&self, chance: f64) -> bool {
        self.rng().random_bool(chance)
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.rng().random_range(0..choices.len())]
    }

    /// Whether a fault of that chance happens now.
    pub fn strikes(&self, chance: f64, fault: &'static str) -> bool {
        let strikes = self.chance(chance);
        self.ledger().note(strikes, fault);
        strikes
    }

    pub fn now(&self) -> Duration {
        lock(&self.clock).now
    }

    pub fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        let ((timer, fired), mut clock) = (oneshot::channel(), lock(&self.clock));
        clock.timers_set += 1;
        let key = (clock.now + duration, clock.timers_set);
        clock.timers.insert(key, timer);
        fired.map(drop).boxed()
    }

    pub fn sleep_up_to(&self, longest: Duration) -> BoxFuture<'static, ()> {
        let share = self.rng().random();
        self.sleep(longest.mul_f64(share))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        lock(&self.clock).new_tasks.push(task.boxed());
    }

    /// Runs the tasks, and jumps to the next timer whenever all of them wait. Returns whether the
    /// timers ran out before the `horizon`.
    pub fn run(&self, horizon: Duration) -> bool {
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        let (waker, mut tasks) = (Waker::from(woken.clone()), FuturesUnordered::new());
        for _ in 0..10_000_000 {
            let has_finished =
                tasks.poll_next_unpin(&mut Context::from_waker(&waker)) == Poll::Ready(Some(()));
            let mut clock = lock(&self.clock);
            if woken.0.swap(false, Ordering::Relaxed) || has_finished || !clock.new_tasks.is_empty()
            {
                tasks.extend(clock.new_tasks.drain(..));
                continue;
            }
            match clock.timers.pop_first() {
                None => return true,
                Some((_, timer)) if timer.is_canceled() => {}
                Some(((time, _), _)) if time > horizon => return false,
                Some(((time, _), timer)) => (clock.now, _) = (time, timer.send(())),
            }
        }
        panic!("time stands still");
    }
}
