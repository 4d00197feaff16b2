//! The clients whose training has reached NaN or infinity since the last round.

#[derive(Default)]
pub struct Divergence {
    pub count: u32,
    /// How many there were when that was last recorded.
    recorded: u32,
}

impl Divergence {
    /// A round in which every client diverges never has a record, so it leaves a failure: once
    /// `enough` have diverged to have made a sum, and again each time that their number doubles.
    pub fn next_warning(&mut self, enough: u32) -> Option<String> {
        let count = self.count;
        (count >= enough.max(2 * self.recorded)).then(|| {
            self.recorded = count;
            format!(
                "the training of {count} clients has reached NaN or infinity; scale the inputs or \
                 lower `train.learning_rate`"
            )
        })
    }
}
