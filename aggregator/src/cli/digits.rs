//! A statistic as text, with the digits that its error leaves it. The dashboard has the same rule.

/// An answer that is known to so many digits is shown without its error.
pub const DIGITS: i32 = 6;
/// As many as any float holds.
pub const ALL_DIGITS: i32 = 15;

/// The power of ten of the first digit.
fn magnitude(value: f64) -> i32 {
    if value == 0.0 { 0 } else { value.abs().log10().floor() as i32 }
}

/// Rounded to a multiple of ten to the power `place`.
fn rounded(value: f64, place: i32) -> String {
    let rounded = match magnitude(value) - place {
        _ if value == 0.0 => 0.0,
        ..0 => (value / 10f64.powi(place)).round() * 10f64.powi(place),
        more => {
            let decimals = more.min(ALL_DIGITS - 1) as usize;
            format!("{value:.decimals$e}").parse().unwrap_or(value)
        }
    };
    match rounded.abs() {
        0.0 => "0".into(),
        1e-4..1e15 => rounded.to_string(),
        _ => {
            format!("{rounded:.*e}", (magnitude(rounded) - place).clamp(0, ALL_DIGITS - 1) as usize)
        }
    }
}

/// To at `most` so many digits, or all those before the point.
pub fn answer(value: f64, error: Option<f64>, most: i32) -> String {
    let place = |digits: i32| match magnitude(value) {
        first @ ..ALL_DIGITS => (first + 1 - digits).min(0),
        first => first + 1 - digits,
    };
    let Some(error) = error else { return rounded(value, place(most)) };
    match (2.0 * error).log10().ceil() as i32 {
        known if known <= place(DIGITS) => rounded(value, known.max(place(most))),
        _ => format!("{} ± {}", rounded(value, magnitude(error)), rounded(error, magnitude(error))),
    }
}

/// "1 cohort", or "2 cohorts".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
