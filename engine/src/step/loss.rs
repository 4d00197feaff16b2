//! The losses: which labels each takes, and its value, accuracy and gradient on a batch.

use super::logits::{log_odds, logarithm};
use crate::error::{Error, Result, ensure};
use crate::graph::{Form, Meaning};
use crate::ir::{Func, Id, Op, Tape};
use crate::{Element, FitOptions, Graph, Loss, limits};

/// What a label may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Labels {
    /// An index below this, for as many values of the output.
    Classes(usize),
    /// From 0 to 1.
    Probabilities,
    /// -1 or 1, with 0 taken for -1.
    Signs,
    Numbers,
    Unused,
}

impl Labels {
    pub fn allow(self, label: f32) -> bool {
        match self {
            Self::Classes(count) => label.fract() == 0.0 && (0.0..count as f32).contains(&label),
            Self::Probabilities => (0.0..=1.0).contains(&label),
            Self::Signs => [-1.0, 0.0, 1.0].contains(&label),
            Self::Numbers | Self::Unused => label.is_finite(),
        }
    }

    /// Completes "a label must be".
    pub fn rule(self) -> String {
        match self {
            Self::Classes(count) => format!("a whole number from 0 to {}", count - 1),
            Self::Probabilities => "from 0 to 1".into(),
            Self::Signs => "-1, 0 or 1".into(),
            Self::Numbers | Self::Unused => "finite".into(),
        }
    }
}

/// A loss, fitted to the output that it scores.
#[derive(Clone, PartialEq)]
pub struct Objective {
    loss: Loss,
    pub output: usize,
    pub labels: Labels,
    /// What the loss takes the output's values for.
    pub form: Form,
    /// How far apart a label's classes are in the output: 1, where they are on the last axis.
    pub stride: usize,
    /// How many losses a row has. Each has a label, unless labels are unused.
    pub per_row: usize,
    /// Whether the graph gives one loss for a whole batch.
    pub is_pooled: bool,
}

/// A batch's loss, ready to be differentiated.
pub struct Scored {
    pub from: Id,
    /// The gradient of `from`.
    pub seed: Id,
    /// The weighted sums of the losses and of the labels that were classified right.
    pub totals: Id,
}

impl Objective {
    pub fn new(graph: &Graph, options: &FitOptions) -> Result<Self> {
        let loss = options.loss.clone();
        let output = graph.output(match &loss {
            Loss::Output(name) => Some(name),
            _ => options.output.as_deref(),
        })?;
        let (port, has_rows) = (&graph.outputs()[output], graph.has_rows(output));
        let (name, shape, len) = (&port.name, &port.row_shape, port.row_len());
        let Meaning { form, classes } = graph.meaning(output);
        let last = shape.last().copied().unwrap_or(1);
        let classes = classes
            .filter(|one| loss == Loss::CrossEntropy || (one.stride, one.count) == (1, last));
        let (stride, last) = classes.map_or((1, last), |one| (one.stride, one.count));
        ensure!(
            port.element == Element::F32,
            "output \"{name}\" is integers, which have no gradient"
        );
        let labels = match loss {
            Loss::Output(_) if len == 1 => Labels::Unused,
            Loss::Output(_) => {
                return Err(Error::InvalidOptions(format!(
                    "a loss must be a scalar or one value a row, but a row of output \"{name}\" \
                     has shape {shape:?}"
                )));
            }
            Loss::CrossEntropy => {
                ensure!(
                    (2..=limits::WHOLE).contains(&last),
                    "cross-entropy needs one logit for each of two or more classes, but a row of \
                     output \"{name}\" has shape {shape:?}"
                );
                Labels::Classes(last)
            }
            Loss::Hinge if last > 1 => Labels::Classes(last),
            Loss::Hinge => Labels::Signs,
            Loss::BinaryCrossEntropy => Labels::Probabilities,
            Loss::Mse | Loss::Mae => Labels::Numbers,
        };
        ensure!(
            has_rows || labels == Labels::Unused,
            "output \"{name}\" does not start with the batch axis"
        );
        let per_row = if let Labels::Classes(classes) = labels { len / classes } else { len };
        let form = match labels {
            Labels::Probabilities | Labels::Signs => form,
            // Each class's own sigmoid is no distribution, so `cross_entropy` alone can train it.
            Labels::Classes(_) if classes.is_some_and(|one| one.is_normalized) => form,
            _ => Form::Logits,
        };
        Ok(Self { loss, output, labels, form, stride, per_row, is_pooled: !has_rows })
    }

    /// Whether [`Self::logits`] are the output as it is.
    pub fn is_plain(&self) -> bool {
        self.form == Form::Logits && self.stride == 1
    }

    pub fn has_accuracy(&self) -> bool {
        self.loss.has_classes()
    }

    /// The labels, if they are used, and then any weights are the columns from `column` on.
    pub fn score(
        &self,
        tape: &mut Tape,
        output: Id,
        rows: usize,
        column: usize,
        weighted: bool,
    ) -> Result<Scored> {
        let count = rows.saturating_mul(self.per_row);
        let labels = tape.push(Op::Feed(column), &[], vec![count, 1])?;
        let column = column + usize::from(self.labels != Labels::Unused);
        let weights =
            weighted.then(|| tape.push(Op::Feed(column), &[], vec![count, 1])).transpose()?;
        let shares = shares(tape, weights, count)?;
        let logits = self.logits(tape, output, rows)?;
        let is_fused = self.loss == Loss::CrossEntropy && self.form == Form::Logits;
        let (from, seed, mut scores) = if is_fused {
            let seed =
                tape.push(Op::CrossEntropy, &[logits, labels, shares], tape.shape(logits))?;
            (logits, seed, tape.push(Op::Second, &[seed], vec![count, 2])?)
        } else {
            let y =
                if self.loss == Loss::Hinge { self.by_label(tape, output, rows)? } else { logits };
            let losses = self.losses(tape, y, labels)?;
            let right = self.right(tape, logits, labels)?;
            (losses, shares, tape.concat(&[losses, right], 1)?)
        };
        if let Some(weights) = weights {
            // The loss of an ignored label may be infinite.
            scores = tape.binary(Func::Gate, scores, weights)?;
            scores = tape.binary(Func::Mul, scores, weights)?;
        }
        Ok(Scored { from, seed, totals: tape.sum(scores, &[0])? })
    }

    /// The output with a row for each label, and any probabilities as logits. Those of classes are
    /// their logarithms.
    pub fn logits(&self, tape: &mut Tape, output: Id, rows: usize) -> Result<Id> {
        let logits = match self.labels {
            Labels::Classes(_) => logarithm(tape, output, self.form)?,
            _ => log_odds(tape, output, self.form)?,
        };
        self.by_label(tape, logits, rows)
    }

    fn by_label(&self, tape: &mut Tape, mut y: Id, rows: usize) -> Result<Id> {
        let count = rows.saturating_mul(self.per_row);
        if self.is_pooled {
            return tape.reshape(y, &[1, 1]).and_then(|y| tape.broadcast(y, &[count, 1]));
        }
        let width = tape.len(y) / count;
        if self.stride > 1 {
            y = tape.reshape(y, &[count / self.stride, width, self.stride])?;
            y = tape.transpose(y)?;
        }
        tape.reshape(y, &[count, width])
    }

    /// The loss of each label.
    fn losses(&self, tape: &mut Tape, y: Id, labels: Id) -> Result<Id> {
        match self.labels {
            Labels::Unused => Ok(y),
            Labels::Numbers => {
                let error = tape.binary(Func::Sub, y, labels)?;
                if self.loss == Loss::Mse {
                    tape.square(error)
                } else {
                    tape.unary(Func::Abs, error)
                }
            }
            Labels::Probabilities => {
                let (soft, paid) =
                    (tape.unary(Func::Softplus, y)?, tape.binary(Func::Mul, y, labels)?);
                tape.binary(Func::Sub, soft, paid)
            }
            Labels::Signs => {
                let margin = tape.binary(Func::Mul, y, labels)?;
                let shortfall = tape.scalar_with(Func::Sub, 1.0, margin)?;
                tape.unary(Func::Relu, shortfall)
            }
            Labels::Classes(classes) => {
                let all = tape.iota(classes, 1, 2)?;
                let is_label = tape.binary(Func::Equal, all, labels)?;
                let own = tape.binary(Func::Gate, y, is_label)?;
                let own = tape.sum(own, &[1])?;
                if self.loss == Loss::CrossEntropy {
                    return tape.unary(Func::Neg, own);
                }
                let bar = tape.with_scalar(Func::Sub, own, 1.0)?;
                let excess = tape.binary(Func::Sub, y, bar)?;
                let excess = tape.unary(Func::Relu, excess)?;
                let others = tape.binary(Func::Unless, excess, is_label)?;
                tape.mean(others, &[1])
            }
        }
    }

    /// 1 for each label that the output gets right.
    fn right(&self, tape: &mut Tape, y: Id, labels: Id) -> Result<Id> {
        match self.labels {
            Labels::Unused | Labels::Numbers => tape.filled(0.0, &tape.shape(labels)),
            Labels::Probabilities | Labels::Signs => {
                let said = tape.scalar_with(Func::Less, 0.0, y)?;
                let meant = tape.scalar_with(Func::Less, 0.5, labels)?;
                tape.binary(Func::Equal, said, meant)
            }
            Labels::Classes(_) => {
                let best = tape.arg_max(y, 1, false)?;
                tape.binary(Func::Equal, best, labels)
            }
        }
    }
}

/// How much each label counts towards its batch's loss.
fn shares(tape: &mut Tape, weights: Option<Id>, count: usize) -> Result<Id> {
    let Some(weights) = weights else {
        let shares = std::iter::repeat_n(1.0 / count as f32, count).collect();
        return tape.push(Op::Constant(shares), &[], vec![count, 1]);
    };
    let total = tape.sum(weights, &[0])?;
    // A batch whose weights are all 0 then has no gradient, where 0 / 0 would ruin the model.
    let total = tape.with_scalar(Func::Add, total, f32::MIN_POSITIVE)?;
    tape.binary(Func::Div, weights, total)
}
