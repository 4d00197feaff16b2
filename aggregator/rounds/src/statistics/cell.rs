//! The operators: from the totals of one value to its count, mean, quantiles and the rest.

use covey_shared::statistics::{Kind, LOG_UNIT, Measure, Term};
use covey_shared::task::{Field, Operator};
use serde_json::Value;

use super::Summary;

/// JSON's readers take numbers as floats, which hold every integer up to this.
const SAFE: i128 = (1 << 53) - 1;
/// A noised bin is taken to be empty up to this many deviations, which one in three million exceeds.
const DEVIATIONS: f64 = 5.0;

/// The totals of one value.
pub(super) struct Cell<'a> {
    pub field: &'a Field,
    pub measure: &'a Measure,
    pub totals: Vec<i128>,
    /// The deviation of a count.
    pub noise: f64,
}

fn whole(total: i128) -> i64 {
    total.clamp(-SAFE, SAFE) as i64
}

impl Cell<'_> {
    /// The edges of a field's histogram, and the resolution of what else comes from its bins.
    pub fn grid(field: &Field, measure: &Measure) -> (Option<Vec<f64>>, Option<f64>) {
        let cell = Cell { field, measure, totals: vec![0; measure.cell_totals()], noise: 0.0 };
        let edges = || (0..=cell.part(Term::Bins).len()).map(|bin| cell.edge(bin)).collect();
        let resolution = Self::resolution(field, measure);
        (field.has(Operator::Histogram).then(edges), field.has_bins().then_some(resolution))
    }

    pub fn resolution(field: &Field, measure: &Measure) -> f64 {
        measure.bin_width - f64::from(field.kind == Kind::Integer)
    }

    pub fn summary(&self) -> Summary {
        let (has, bins) = (|operator| self.field.has(operator), self.part(Term::Bins));
        let is_filled = |&count: &i128| count as f64 > DEVIATIONS * self.noise;
        let (first, last) = (bins.iter().position(is_filled), bins.iter().rposition(is_filled));
        let (product, logarithm) = self.product().filter(|_| has(Operator::Product)).unzip();
        let quantile = |&share: &f64| Some((share.to_string(), self.quantile(share)?));
        let quantiles = || self.field.quantiles.iter().map(quantile).collect();
        let answers = Summary {
            count: Some(whole(self.total(Term::Count))),
            sum: has(Operator::Sum).then(|| self.sum()),
            digits: has(Operator::Sum).then(|| self.digits()).flatten(),
            mean: self.mean().filter(|_| has(Operator::Mean)),
            variance: self.variance().filter(|_| has(Operator::Variance)),
            product: product.flatten(),
            logarithm: logarithm.flatten(),
            minimum: first.map(|bin| self.edge(bin)).filter(|_| has(Operator::Minimum)),
            maximum: last.map(|bin| self.top(bin)).filter(|_| has(Operator::Maximum)),
            quantiles: has(Operator::Quantiles).then(quantiles).flatten(),
            histogram: has(Operator::Histogram).then(|| bins.iter().copied().map(whole).collect()),
            ..Summary::default()
        };
        Summary { errors: self.errors(&answers), ..answers }
    }

    /// Empty if clients do not send it.
    pub fn part(&self, term: Term) -> &[i128] {
        let mut rest = &self.totals[..];
        for part in &self.measure.parts {
            let (own, after) = rest.split_at(part.totals);
            if part.term == term {
                return own;
            }
            rest = after;
        }
        &[]
    }

    pub fn total(&self, term: Term) -> i128 {
        self.part(term).first().copied().unwrap_or(0)
    }

    fn count(&self) -> Option<i128> {
        Some(self.total(Term::Count)).filter(|&count| count > 0)
    }

    pub fn range(&self) -> [f64; 2] {
        self.measure.range.unwrap_or_default()
    }

    /// The values' sum in steps, which is exact however far the origin is from them.
    fn steps(&self) -> i128 {
        let origin = (self.measure.origin / self.measure.step) as i128;
        origin.saturating_mul(self.total(Term::Count)).saturating_add(self.total(Term::Sum))
    }

    fn sum(&self) -> Value {
        match (self.field.kind, self.steps()) {
            (Kind::Integer, sum) if (-SAFE..=SAFE).contains(&sum) => whole(sum).into(),
            (_, steps) => (steps as f64 * self.measure.step).into(),
        }
    }

    fn digits(&self) -> Option<String> {
        let sum = self.steps();
        (self.field.kind == Kind::Integer && !(-SAFE..=SAFE).contains(&sum))
            .then(|| sum.to_string())
    }

    pub fn mean(&self) -> Option<f64> {
        let [low, high] = self.range();
        Some((self.steps() as f64 * self.measure.step / self.count()? as f64).clamp(low, high))
    }

    /// The squares are moved to the whole step next to the mean before any rounding, so nothing
    /// cancels in floating point.
    fn variance(&self) -> Option<f64> {
        let (count, sum, [low, high]) = (self.count()?, self.total(Term::Sum), self.range());
        let (near, rest) = (sum / count, sum % count);
        let moved = near.saturating_mul(sum.saturating_add(rest));
        let squares = self.total(Term::Squares).saturating_sub(moved);
        let steps = squares as f64 / count as f64 - (rest as f64 / count as f64).powi(2);
        Some((steps * self.measure.step.powi(2)).clamp(0.0, (high - low).powi(2) / 4.0))
    }

    /// With the logarithm of its magnitude.
    fn product(&self) -> Option<(Option<f64>, Option<f64>)> {
        let count = self.count()? as f64;
        if self.total(Term::Zero) != 0 {
            return Some((Some(0.0), None));
        }
        let log = self.measure.log_origin * count + self.total(Term::Logarithm) as f64 * LOG_UNIT;
        let size = if self.field.kind == Kind::Integer { log.exp().round() } else { log.exp() };
        let product = if self.total(Term::Negative) % 2 == 0 { size } else { -size };
        Some((product.is_normal().then_some(product), Some(log)))
    }

    fn edge(&self, bin: usize) -> f64 {
        let ([low, high], bins) = (self.range(), self.part(Term::Bins).len());
        match self.field.kind {
            Kind::Integer => low + bin as f64 * self.measure.bin_width,
            // Rounded once, so that round numbers stay round.
            _ => (low * (bins - bin) as f64 + high * bin as f64) / bins as f64,
        }
    }

    /// No value in the bin is greater.
    fn top(&self, bin: usize) -> f64 {
        (self.edge(bin + 1) - f64::from(self.field.kind == Kind::Integer)).min(self.range()[1])
    }

    /// The least value that this share of the values does not exceed, if those of a bin lie evenly.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let counts = || self.part(Term::Bins).iter().map(|&count| count as f64);
        // A tenth of 30 is a little over 3 in floating point.
        let rank = (share * counts().sum::<f64>() * (1.0 - 1e-14)).ceil().max(1.0);
        let mut below = 0.0;
        let (bin, count) = counts().enumerate().find(|(_, count)| {
            below += count;
            below >= rank
        })?;
        let within = 1.0 - (below - rank + 0.5) / count;
        let value = self.edge(bin) + within * (self.top(bin) - self.edge(bin));
        Some(if self.field.kind == Kind::Integer { value.round() } else { value })
    }
}
