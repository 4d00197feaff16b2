//! From a task's `[statistics]` to the totals that each client keeps of its records.

use super::field::GRID_BITS;
use super::{Field, Operator, OutOfRange, Statistics};
use crate::data::Missing;
use crate::statistics::{Kind, LOG_UNIT, Measure, Part, StatisticsQuery, Term};

impl StatisticsQuery {
    /// Each field must be valid.
    pub fn of(statistics: &Statistics) -> Self {
        let keys = Vec::from_iter(statistics.keys.clone());
        let measure = |(name, field): (&String, _)| Measure::of(name, field, &keys);
        let mut measures = Vec::from_iter(statistics.fields.iter().map(measure));
        let terms: usize = measures.iter().map(|each| each.elements() * each.parts.len()).sum();
        let norm = f64::from(statistics.max_records.unwrap_or(1)) * (terms as f64).sqrt();
        measures.iter_mut().flat_map(|each| &mut each.parts).for_each(|part| part.scale /= norm);
        Self {
            noised: statistics.max_records.is_some(),
            clamp: statistics.out_of_range == OutOfRange::Clamp,
            skip_missing: statistics.missing == Missing::Skip,
            skip_unlisted: statistics.unlisted == Missing::Skip,
            keys,
            measures,
        }
    }
}

impl Measure {
    fn of(name: &str, field: &Field, keys: &[(String, Vec<String>)]) -> Self {
        let [low, high] = field.range.unwrap_or([0.0, 1.0]);
        let bins = f64::from(field.bins);
        let (step, bin_width, bins) = match field.kind {
            // Bins of equally many whole numbers.
            Kind::Integer => {
                let width = ((high - low + 1.0) / bins).ceil();
                (1.0, width, ((high - low + 1.0) / width).ceil())
            }
            // A power of two, so that whole numbers and halves lie on the grid.
            _ => (
                2f64.powi((high - low).log2().ceil() as i32 - GRID_BITS),
                (high - low) / bins,
                bins,
            ),
        };
        let origin = (low.midpoint(high) / step).round() * step;
        let reach = ((high - origin).max(origin - low) / step).ceil();
        let is_positive = low > 0.0;
        let (log_origin, log_reach) = match is_positive {
            true => (low.ln().midpoint(high.ln()), (high.ln() - low.ln()) / 2.0 / LOG_UNIT + 1.0),
            false => (0.0, 1.0),
        };

        use Operator::*;
        let wants = |operators: &[Operator]| operators.iter().any(|each| field.has(*each));
        let parts = [
            (true, Term::Count, 1.0),
            (wants(&[Sum, Mean, Variance]), Term::Sum, reach),
            (wants(&[Variance]), Term::Squares, reach * reach),
            (wants(&[Product]), Term::Logarithm, log_reach),
            (wants(&[Product]) && !is_positive, Term::Negative, 1.0),
            (wants(&[Product]) && !is_positive, Term::Zero, 1.0),
            (field.has_bins(), Term::Bins, 1.0),
        ];
        let part = |(_, term, largest): (bool, Term, f64)| Part {
            term,
            totals: if term == Term::Bins { bins as usize } else { 1 },
            wide: matches!(term, Term::Sum | Term::Squares | Term::Logarithm),
            scale: 1.0 / largest,
        };
        let by = keys.iter().position(|(column, _)| Some(column) == field.by.as_ref());
        Self {
            column: field.column.as_deref().unwrap_or(name).into(),
            kind: field.kind,
            length: field.length,
            by,
            range: field.range,
            origin,
            step,
            log_origin,
            bin_width,
            frequent: field.has(Frequent),
            parts: parts.into_iter().filter(|(is_wanted, ..)| *is_wanted).map(part).collect(),
            groups: by.map_or(1, |by| keys[by].1.len()),
        }
    }
}
