//! Scores the outputs of a model that runs elsewhere, such as in PyTorch, as the engine's are scored.

use covey_engine::{FitOptions, Form, Graph, Labels, Loss};
use covey_shared::evaluation::{Scoring, Tally};

use crate::error::Error;
use crate::score::Label;

/// PyTorch's `binary_cross_entropy` takes no logarithm below this, and nor does the engine.
const LEAST_LOG: f32 = -100.0;
/// How far from 1 the probabilities of the classes may add up, as in half precision.
const SUM_ERROR: f32 = 0.01;

/// Values in row-major order, as many as the shape says.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub values: &'a [f32],
    pub shape: &'a [usize],
}

#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub outputs: Array<'a>,
    /// A loss that the model computes itself needs none.
    pub labels: Option<Array<'a>>,
    /// One for each row.
    pub weights: Option<&'a [f32]>,
}

/// What is left of a batch that its caller has scored.
#[derive(Clone, Copy)]
pub struct Means {
    pub examples: usize,
    pub loss: f64,
    pub accuracy: Option<f64>,
}

pub struct Scorer {
    tally: Tally,
    scoring: Scoring,
    loss: Loss,
    ignored: Option<f32>,
    /// `None` if neither a graph nor the caller says, and the outputs are taken for logits.
    form: Option<Form>,
    /// The labels of a row, where only its means are given.
    per_row: usize,
    rows: usize,
    /// Whether all outputs so far could be probabilities, and whether any is not 0. Zeros alone
    /// are the logits of an untrained model.
    are_probable: bool,
    has_nonzero: bool,
}

/// How a batch's outputs go with its labels.
struct Arrangement {
    kind: Labels,
    /// How many outputs a label has, and how far apart they are.
    width: usize,
    stride: usize,
}

macro_rules! refuse {
    ($($text:tt)*) => { return Err(Error::Data(format!($($text)*))) };
}

impl Scorer {
    /// A `graph` that can run shows whether the outputs are logits or probabilities.
    pub fn new(graph: &Graph, options: &FitOptions, scoring: Scoring) -> Result<Self, Error> {
        let (form, per_row) = match graph.can_run() {
            true => (Some(graph.form(options)?), graph.labels(options)?.1),
            false => ((!options.loss.has_classes()).then_some(Form::Logits), 1),
        };
        Ok(Self {
            tally: Tally::new(scoring, 0),
            scoring,
            loss: options.loss.clone(),
            ignored: (options.ignore_label.filter(|_| options.loss.has_classes()))
                .map(|label| label as f32),
            form,
            per_row,
            rows: 0,
            are_probable: true,
            has_nonzero: false,
        })
    }

    /// Says what the outputs are, whatever a graph shows. A loss without classes takes them as they are.
    pub fn expect_probabilities(&mut self, are_probabilities: bool) {
        let are_probabilities = are_probabilities && self.loss.has_classes();
        self.form = Some(if are_probabilities { Form::Probabilities } else { Form::Logits });
    }

    pub fn add(&mut self, batch: Batch<'_>) -> Result<(), Error> {
        let Batch { outputs, labels, weights } = batch;
        let is_pooled = matches!(self.loss, Loss::Output(_)) && outputs.values.len() == 1;
        let rows = match labels.filter(|_| is_pooled).unwrap_or(outputs).shape.first() {
            Some(&rows) => rows,
            None if is_pooled => {
                refuse!("one loss for a batch needs its labels, to count its rows")
            }
            None => 1,
        };
        let Arrangement { kind, width, stride } = self.arrange(outputs, labels, rows)?;
        let labels = labels.filter(|_| kind != Labels::Unused).map(|labels| labels.values);
        if let Some(weights) = weights.filter(|weights| weights.len() != rows) {
            refuse!("a batch has {rows} rows but {} weights", weights.len());
        }

        let (count, form) = (labels.map_or(rows, <[f32]>::len), self.form.unwrap_or(Form::Logits));
        let (mut own, mut logits, mut buffer) = (Vec::new(), Vec::new(), Vec::new());
        for at in 0..count {
            let in_batch = at / (count / rows);
            let (row, label) = (self.rows + in_batch, labels.map_or(0.0, |all| all[at]));
            let weight = weights.map_or(1.0, |all| all[in_batch]);
            if !(weight.is_finite() && weight >= 0.0) {
                refuse!("the weight of row {row} is {weight}, and must be finite and not negative");
            }
            if weight == 0.0 || Some(label) == self.ignored {
                continue;
            }
            if !kind.allow(label) {
                refuse!("the label of row {row} is {label}, and must be {}", kind.rule());
            }
            // A batch's one loss stands for each of its rows.
            let first = (at / stride * width * stride + at % stride) % outputs.values.len();
            own.clear();
            own.extend(outputs.values[first..].iter().step_by(stride).take(width));
            let is_outside = |value: &&f32| **value < 0.0 || **value > 1.0;
            if form == Form::Probabilities
                && let Some(value) = own.iter().find(is_outside)
            {
                refuse!(
                    "row {row} has the output {value}, where the model gives probabilities; for \
                     logits, pass probabilities=False"
                );
            }
            self.are_probable = self.are_probable && is_probable(&own);
            self.has_nonzero = self.has_nonzero || own.iter().any(|&value| value != 0.0);
            logits.clear();
            logits.extend(own.iter().map(|&value| logit(value, form, kind)));
            let outputs = if self.loss == Loss::Hinge { &own } else { &logits };
            let label =
                Label { value: label.into(), weight: weight.into(), outputs, logits: &logits };
            label.count(&mut self.tally, &self.loss, form, &mut buffer);
        }
        self.rows += rows;
        Ok(())
    }

    /// Refuses them where a figure would then be wrong, or be that of the other clients alone.
    pub fn add_means(&mut self, Means { examples, loss, accuracy }: Means) -> Result<(), Error> {
        if self.scoring.has_confusion() {
            refuse!(
                "the task counts a confusion matrix, which a loss and an accuracy cannot fill; give \
                 the outputs and the labels, or in a task with no graph, leave out `data.classes`"
            );
        }
        if examples == 0 {
            return Ok(());
        }
        let weight = examples as f64 * self.per_row as f64;
        match accuracy {
            _ if self.scoring.classes() == 0 => {}
            Some(accuracy @ 0.0..=1.0) => self.tally.add_right(weight * accuracy),
            Some(accuracy) => refuse!("the accuracy is {accuracy}, and must be from 0 to 1"),
            None => refuse!("the task's loss has classes, so its results need an accuracy too"),
        }
        self.tally.add(weight, loss);
        self.rows = self.rows.saturating_add(examples);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Tally, Error> {
        if self.rows == 0 {
            refuse!("there are no rows");
        }
        if self.form.is_none() && self.are_probable && self.has_nonzero {
            refuse!(
                "the outputs could be probabilities or logits, and the task has no graph to tell; \
                 pass probabilities=True or probabilities=False"
            );
        }
        self.tally.add_rows(self.rows);
        Ok(self.tally)
    }

    fn arrange(
        &self,
        outputs: Array<'_>,
        labels: Option<Array<'_>>,
        rows: usize,
    ) -> Result<Arrangement, Error> {
        let (shape, single) = (outputs.shape, |kind| Ok(Arrangement { kind, width: 1, stride: 1 }));
        if let Loss::Output(_) = self.loss {
            if ![1, rows].contains(&outputs.values.len()) {
                refuse!("a loss must be a scalar or one value a row, but has shape {shape:?}");
            }
            return single(Labels::Unused);
        }
        let Some(Array { shape: given, .. }) = labels else { refuse!("the loss needs labels") };
        let is_paired = long_axes(shape).eq(long_axes(given));
        match self.loss {
            Loss::Mse | Loss::Mae if is_paired => return single(Labels::Numbers),
            Loss::BinaryCrossEntropy if is_paired => {
                return self.with_classes(2, single(Labels::Probabilities)?);
            }
            Loss::Hinge if is_paired => return self.with_classes(2, single(Labels::Signs)?),
            Loss::CrossEntropy | Loss::Hinge => {}
            _ => refuse!(
                "the outputs have shape {shape:?} and the labels {given:?}, and the loss takes a label for each output"
            ),
        }

        // PyTorch's losses have the classes on axis 1, and its transformers on the last.
        let fits = |&axis: &usize| {
            let rest = long_axes(&shape[..axis]).chain(long_axes(&shape[axis + 1..]));
            (axis == 1 || axis + 1 == shape.len()) && shape[axis] > 1 && rest.eq(long_axes(given))
        };
        let axis = match Vec::from_iter((1..shape.len()).filter(fits))[..] {
            [axis] => axis,
            [] => refuse!(
                "the outputs have shape {shape:?} and the labels {given:?}; a label is the index of \
                 its class, and the outputs have one more axis, the second or the last, with a \
                 score for each of two or more classes"
            ),
            _ => refuse!(
                "in outputs of shape {shape:?}, the classes could be on the second axis or the \
                 last; reshape the outputs to [labels, classes], and flatten the labels"
            ),
        };
        let (width, stride) = (shape[axis], shape[axis + 1..].iter().product());
        self.with_classes(width, Arrangement { kind: Labels::Classes(width), width, stride })
    }

    fn with_classes(&self, classes: usize, arrangement: Arrangement) -> Result<Arrangement, Error> {
        let wanted = self.scoring.classes();
        if wanted != Scoring::UNKNOWN_CLASSES && wanted as usize != classes {
            refuse!("the outputs are for {classes} classes, and the task has {wanted}");
        }
        Ok(arrangement)
    }
}

/// An axis of 1 moves no value, and models differ in whether they keep it.
fn long_axes(shape: &[usize]) -> impl Iterator<Item = usize> {
    shape.iter().copied().filter(|&length| length != 1)
}

/// Whether a label's outputs could have come from a sigmoid or a softmax.
fn is_probable(outputs: &[f32]) -> bool {
    let is_whole = || (outputs.iter().sum::<f32>() - 1.0).abs() < SUM_ERROR;
    outputs.iter().all(|value| (0.0..=1.0).contains(value)) && (outputs.len() == 1 || is_whole())
}

/// The log-odds of a single score, or the logarithm of a class's probability.
fn logit(value: f32, form: Form, kind: Labels) -> f32 {
    // Unlike `max`, `clamp` keeps a NaN.
    let floor = |log: f32| log.clamp(LEAST_LOG, 0.0);
    match (form, kind) {
        (Form::Logits, _) | (Form::LogProbabilities, Labels::Classes(_)) => value,
        (Form::Probabilities, Labels::Classes(_)) => floor(value.ln()),
        (Form::Probabilities, _) => floor(value.ln()) - floor((-value).ln_1p()),
        (Form::LogProbabilities, _) => floor(value) - floor((-value.exp_m1()).ln()),
    }
}
