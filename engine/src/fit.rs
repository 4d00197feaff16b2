//! A training run, which its caller drives a slice of steps at a time.

use crate::device::{Device, Run};
use crate::error::Error;
use crate::step::{self, Job, Objective, Recipe, State};
use crate::{Dataset, FitOptions, Graph};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FitReport {
    pub steps: u64,
    /// Distinct rows trained on.
    pub examples: u64,
    /// The weighted mean over the labels of all steps, each measured before its step's update.
    pub loss: f32,
    /// The share of those that were classified right, weighted likewise. It is `None` where the
    /// loss has no classes.
    pub accuracy: Option<f32>,
}

/// Dropping it stops training, and the model keeps the weights of the steps that were done.
pub struct Fit<'a> {
    run: Run<'a>,
    batches: Batches,
    /// The shared buffer in which the steps add up their scores.
    totals: usize,
    /// How many of the first shared buffers hold weights.
    parameters: usize,
    objective: Objective,
    /// The sum of the weights of each row's labels, if they have weights.
    weights: Option<Vec<f32>>,
    weight_seen: f64,
    rows_seen: u64,
    steps: u64,
    total_steps: u64,
}

impl<'a> Fit<'a> {
    pub(crate) fn new(
        graph: &Graph,
        device: &'a mut Device,
        data: &'a Dataset,
        options: &FitOptions,
    ) -> Result<Self, Error> {
        options.validate()?;
        let table = data.table(graph, options)?;
        let recipe = Recipe::new(graph, options, table.weighted)?;
        let (rows, size) = (table.rows, options.batch_size);
        let weights = table.columns.last().filter(|_| table.weighted);
        let weights =
            weights.map(|all| all.values.chunks(all.width).map(|row| row.iter().sum()).collect());
        let all_steps = rows.div_ceil(size) as u64 * u64::from(options.epochs);

        prepare(graph, device, &recipe, options)?;
        Ok(Self {
            run: device.start(graph, Job::train(recipe), table.columns, (rows, size))?,
            batches: Batches {
                order: (0..rows as u32).collect(),
                taken: 0,
                size,
                shuffler: options.shuffle.then(|| fastrand::Rng::with_seed(options.seed)),
            },
            totals: State::Totals.index(graph),
            parameters: graph.parameters().len(),
            objective: Objective::new(graph, options)?,
            weights,
            weight_seen: 0.0,
            rows_seen: 0,
            steps: 0,
            total_steps: all_steps.min(options.max_steps.unwrap_or(u64::MAX)),
        })
    }

    pub fn total_steps(&self) -> u64 {
        self.total_steps
    }

    /// Takes up to `steps` more steps, and gives the number done so far. On a GPU it waits for
    /// them to complete, but reads nothing back.
    pub async fn advance(&mut self, steps: u64) -> Result<u64, Error> {
        for _ in 0..steps.min(self.total_steps - self.steps) {
            let rows = self.batches.next();
            self.steps += 1;
            self.rows_seen += rows.len() as u64;
            self.weight_seen += match &self.weights {
                Some(weights) => rows.iter().map(|&row| f64::from(weights[row as usize])).sum(),
                None => (rows.len() * self.objective.per_row) as f64,
            };
            self.run.step(rows).await?;
        }
        self.run.wait().await?;
        Ok(self.steps)
    }

    /// Whether the losses so far and the weights are finite. It reads each tensor by itself, which
    /// is slow on a GPU.
    pub async fn is_finite(&mut self) -> Result<bool, Error> {
        let mut is_finite = true;
        for shared in (0..self.parameters).chain([self.totals]) {
            // A fold has no early exit, so it is vectorized.
            let values = self.run.shared(shared).await?;
            is_finite &= values.iter().fold(true, |all, value| all & value.is_finite());
        }
        Ok(is_finite)
    }

    /// Takes the steps that are left.
    pub async fn finish(mut self) -> Result<FitReport, Error> {
        self.advance(u64::MAX).await?;
        let totals = self.run.shared(self.totals).await?;
        let mean = |total: f32| (f64::from(total) / self.weight_seen.max(f64::MIN_POSITIVE)) as f32;
        Ok(FitReport {
            steps: self.steps,
            examples: self.rows_seen.min(self.batches.order.len() as u64),
            loss: mean(totals[0]),
            // The two sums round differently.
            accuracy: self.objective.has_accuracy().then(|| mean(totals[1]).clamp(0.0, 1.0)),
        })
    }
}

/// Puts the scores, the noise and the optimizer at the start of a fit.
pub(crate) fn prepare(
    graph: &Graph,
    device: &mut Device,
    recipe: &Recipe,
    options: &FitOptions,
) -> Result<(), Error> {
    // Each word of the noise's key is a whole number that an `f32` holds.
    let mut random = fastrand::Rng::with_seed(!options.seed);
    let [low, high] = [0; 2].map(|_| random.u32(..1 << 24) as f32);
    device.write(State::Totals.index(graph), &[0.0; 2])?;
    device.write(State::Settings.index(graph), &step::settings(options))?;
    device.write(State::Clock.index(graph), &[low, high, 0.0, 0.0, 0.0])?;
    device.reset(State::first_moment(graph), &step::buffer_lens(graph, recipe))?;
    device.copy(&step::anchors(graph, recipe))
}

/// The rows of each step, epoch after epoch.
struct Batches {
    order: Vec<u32>,
    taken: usize,
    size: usize,
    shuffler: Option<fastrand::Rng>,
}

impl Batches {
    fn next(&mut self) -> &[u32] {
        let start = self.taken % self.order.len();
        if let (0, Some(shuffler)) = (start, &mut self.shuffler) {
            // `Rng::shuffle` draws `usize`s, so wasm would get another order than the server.
            for last in (1..self.order.len()).rev() {
                self.order.swap(last, shuffler.u32(..=last as u32) as usize);
            }
        }
        self.taken = start.saturating_add(self.size).min(self.order.len());
        &self.order[start..self.taken]
    }
}
