//! Lets tensors whose lives do not overlap share a buffer.

use super::{Local, Plan, Slot};

/// Replaces the plan's one buffer per tensor with as few as a greedy pass finds.
pub fn share(plan: &mut Plan) {
    let tensors = std::mem::take(&mut plan.locals);
    let mut last_use = vec![0; tensors.len()];
    for (time, call) in plan.calls.iter().enumerate() {
        for place in call.inputs.iter().flatten().chain([&call.out]) {
            if let Slot::Local(tensor) = place.slot {
                last_use[tensor] = time;
            }
        }
    }
    plan.results.iter().for_each(|&tensor| last_use[tensor] = usize::MAX);

    let mut pool = Pool { tensors: &tensors, homes: vec![None; tensors.len()], ..Pool::default() };
    for feed in &mut plan.feeds {
        feed.local = pool.home(feed.local);
    }
    for (time, call) in plan.calls.iter_mut().enumerate() {
        // Buffers are freed only after the output has its own, so no call reads what it writes.
        let mut ended = Vec::new();
        for place in call.inputs.iter_mut().flatten().chain([&mut call.out]) {
            if let Slot::Local(tensor) = &mut place.slot {
                let home = pool.home(*tensor);
                if last_use[*tensor] == time && !ended.contains(&home) {
                    ended.push(home);
                }
                *tensor = home;
            }
        }
        ended.into_iter().for_each(|home| pool.release(home));
    }
    for result in &mut plan.results {
        *result = pool.home(*result);
    }
    plan.locals = pool.buffers;
}

#[derive(Default)]
struct Pool<'a> {
    tensors: &'a [Local],
    /// The buffer of each tensor that has one yet.
    homes: Vec<Option<usize>>,
    buffers: Vec<Local>,
    /// Unused buffers, shortest first.
    free: Vec<usize>,
}

impl Pool<'_> {
    fn home(&mut self, tensor: usize) -> usize {
        if let Some(home) = self.homes[tensor] {
            return home;
        }
        let home = match self.tensors[tensor] {
            // The shortest buffer that fits, or else the longest, which then grows.
            Local::Scratch(len) if !self.free.is_empty() => {
                let home = self.free.remove(self.first_holding(len).min(self.free.len() - 1));
                self.buffers[home] = Local::Scratch(len.max(self.buffers[home].len()));
                home
            }
            ref local => {
                self.buffers.push(local.clone());
                self.buffers.len() - 1
            }
        };
        self.homes[tensor] = Some(home);
        home
    }

    fn release(&mut self, home: usize) {
        if let Local::Scratch(len) = self.buffers[home] {
            self.free.insert(self.first_holding(len), home);
        }
    }

    fn first_holding(&self, len: usize) -> usize {
        self.free.partition_point(|&home| self.buffers[home].len() < len)
    }
}
