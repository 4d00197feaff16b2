//! Turns Rényi differential privacy into ε and δ.
//!
//! A mechanism has *cost* ρ if its Rényi divergence of each whole order α ≥ 2 is at most αρ. Costs
//! add up over participations. Clients select themselves, so nothing is claimed for sampling.

/// Enough for an ε of 10⁻⁴.
const HIGHEST_ORDER: u32 = 1 << 20;

/// Every order up to 64, and then steps of about 3%.
fn orders() -> impl Iterator<Item = f64> {
    let next = |&order: &u32| (order < HIGHEST_ORDER).then(|| order + (order / 32).max(1));
    std::iter::successors(Some(2), next).map(f64::from)
}

/// What the conversion at one order adds to the divergence (Canonne, Kamath and Steinke 2020).
fn conversion(order: f64, delta: f64) -> f64 {
    (1.0 - 1.0 / order).ln() - (delta * order).ln() / (order - 1.0)
}

pub fn epsilon(cost: f64, delta: f64) -> f64 {
    if cost == 0.0 {
        return 0.0;
    }
    let bounds = orders().map(|order| order * cost + conversion(order, delta));
    bounds.fold(f64::INFINITY, f64::min).max(0.0)
}

/// The inverse of [`epsilon`]. It is not positive if no cost is small enough.
#[cfg(feature = "server")]
pub(crate) fn affordable_cost(epsilon: f64, delta: f64) -> f64 {
    orders().map(|order| (epsilon - conversion(order, delta)) / order).fold(f64::MIN, f64::max)
}
