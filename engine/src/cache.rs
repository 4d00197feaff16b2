//! The plans that a back end keeps ready to run.

use crate::error::Result;
use crate::plan::Plan;
use crate::step::Job;

#[derive(Clone, PartialEq)]
pub struct Key {
    pub job: Job,
    pub rows: usize,
}

pub type Planner<'a> = dyn Fn(&Key) -> Result<Plan> + 'a;

/// Plans in a back end's own form, the most recently used last.
pub struct Cache<T>(Vec<(Key, T)>);

impl<T> Cache<T> {
    /// A full and a short batch, for both training and prediction.
    const CAPACITY: usize = 4;

    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// The entries for `keys`, in order, with any that were missing made by `build`.
    pub fn get(
        &mut self,
        keys: &[Key],
        mut build: impl FnMut(&Key) -> Result<T>,
    ) -> Result<&mut [(Key, T)]> {
        for key in keys {
            let entry = match self.0.iter().position(|(cached, _)| cached == key) {
                Some(index) => self.0.remove(index),
                None => {
                    // Evicting first lets the new plan take over the old one's memory.
                    if self.0.len() == Self::CAPACITY {
                        self.0.remove(0);
                    }
                    (key.clone(), build(key)?)
                }
            };
            self.0.push(entry);
        }
        let first = self.0.len() - keys.len();
        Ok(&mut self.0[first..])
    }
}

/// Which of a run's plans is for batches of `rows`.
pub fn position<T>(entries: &[(Key, T)], rows: usize) -> usize {
    let found = entries.iter().position(|(key, _)| key.rows == rows);
    found.expect("a run has a plan for each of its batch sizes")
}
