//! How far each answer may be from that of the clients' own values, so that none is shown with
//! digits that it lacks.

use std::collections::BTreeMap;

use covey_shared::statistics::{Kind, Term};

use super::Summary;
use super::cell::Cell;

/// Bounds what each factor adds to the error of a product's logarithm.
const LOG_ROUNDING: f64 = 1e-12;
/// JSON has no infinity.
const LARGEST: f64 = 1e308;

impl Cell<'_> {
    /// For each of the `answers` that is not exact: the bound that rounding or the bins set, or the
    /// standard deviation that the noise gives it, whichever is larger.
    pub fn errors(&self, answers: &Summary) -> BTreeMap<String, f64> {
        let ([low, high], noise) = (self.range(), self.noise);
        let count = self.total(Term::Count).max(0) as f64;
        let (origin, reach) = (self.measure.origin, (high - low) / 2.0);
        let rounding = if self.field.kind == Kind::Float { self.measure.step / 2.0 } else { 0.0 };
        let resolution = Self::resolution(self.field, self.measure);

        // Every total has noise of its own, the count too, and the answers are taken as linear in it.
        let (share, offset) = (noise / count, self.mean().unwrap_or(origin) - origin);
        let sum = (count * rounding).max(noise * origin.hypot(reach));
        let mean = rounding.max(share * reach.hypot(offset)).min(high - low);
        let variance = |variance: f64| {
            let spread = reach.powi(2).hypot(2.0 * offset * reach).hypot(offset.powi(2) - variance);
            (rounding * (2.0 * variance.sqrt() + rounding)).max(share * spread).min(reach.powi(2))
        };
        let log_noise = || noise * self.measure.log_origin.hypot((high / low).ln() / 2.0);
        let logarithm = if noise > 0.0 { log_noise() } else { count * LOG_ROUNDING };
        let product = |product: f64| match product.abs() * logarithm.exp_m1() {
            ..0.5 if self.field.kind == Kind::Integer && noise == 0.0 => 0.0,
            error => error,
        };
        let quantile = |&at: &f64| {
            // The bins below a quantile move its rank one way, and the others the other way.
            let below = self.quantile(at).map_or(at, |value| (value - low) / (high - low));
            let weight = below * (1.0 - at).powi(2) + (1.0 - below) * at.powi(2);
            let slip = share * (self.part(Term::Bins).len() as f64 * weight).sqrt();
            let ends = self.quantile((at - slip).max(0.0)).zip(self.quantile((at + slip).min(1.0)));
            let spread = ends.map_or(reach, |(least, most)| (most - least) / 2.0);
            (at.to_string(), Some(resolution.max(spread)))
        };

        let named = [
            ("count", Some(noise)),
            ("sum", answers.sum.as_ref().map(|_| sum)),
            ("mean", answers.mean.map(|_| mean)),
            ("variance", answers.variance.map(variance)),
            ("product", answers.product.map(product)),
            ("logarithm", answers.logarithm.map(|_| logarithm)),
            ("minimum", answers.minimum.map(|_| resolution)),
            ("maximum", answers.maximum.map(|_| resolution)),
        ];
        let shares = self.field.quantiles.iter().filter(|_| answers.quantiles.is_some());
        let all =
            named.map(|(name, error)| (name.into(), error)).into_iter().chain(shares.map(quantile));
        all.filter_map(|(name, error)| Some((name, error.filter(|&e| e > 0.0)?.min(LARGEST))))
            .collect()
    }
}
