//! What a helper asks of every batch's terms, whoever sends them.

use std::time::Duration;

use covey_shared::batch::{MAX_REPORTS, Terms};
use covey_shared::privacy::epsilon;
use covey_shared::{Code, Refusal};

/// The default of `privacy.delta`.
const DELTA: f64 = 1e-6;
/// How far the aggregator's clock may be ahead of the helper's.
const SKEW: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "What every batch must meet")]
pub struct Floors {
    /// The fewest reports of which a sum is released
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = reports())]
    min_reports: u32,
    /// The most reports that a batch may take
    #[arg(long, value_name = "N", default_value_t = MAX_REPORTS, value_parser = reports())]
    max_reports: u32,
    /// The most that one report may cost its client, at a delta of 1e-6. It rules out exact sums
    /// [default: no limit]
    #[arg(long, value_name = "EPSILON")]
    max_epsilon: Option<f64>,
    /// The most values that a report may have
    #[arg(long, value_name = "N", default_value_t = 10_000_000)]
    max_values: usize,
    /// How long a batch may stay open
    #[arg(long, value_name = "TIME", default_value = "90days", value_parser = humantime::parse_duration)]
    max_expiry: Duration,
}

fn reports() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_REPORTS))
}

impl Floors {
    /// For an embedded helper, whose operator writes the tasks too.
    pub(crate) const NONE: Self = Self {
        min_reports: 1,
        max_reports: MAX_REPORTS,
        max_epsilon: None,
        max_values: usize::MAX,
        max_expiry: Duration::MAX,
    };

    pub fn validate(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.min_reports <= self.max_reports,
            "--min-reports is above --max-reports"
        );
        let is_sound = |most: f64| most > 0.0 && most.is_finite();
        anyhow::ensure!(
            self.max_epsilon.is_none_or(is_sound),
            "--max-epsilon must be a number above 0"
        );
        Ok(())
    }

    /// `now` is in seconds since 1970. Each refusal names what the aggregator's task can change.
    pub(crate) fn check(&self, terms: &Terms, now: u64) -> Result<(), Refusal> {
        terms.validate().map_err(|problem| Code::Conflict.because(problem))?;
        let Self { min_reports, max_reports, max_epsilon, max_values, max_expiry } = *self;
        let lasts = Duration::from_secs(terms.expiry.saturating_sub(now));
        let (values, spent) =
            (terms.layout.values + terms.layout.totals, epsilon(terms.cost(), DELTA));
        let problem = if terms.min_reports < min_reports {
            format!(
                "it releases no sum of under {min_reports} reports (--min-reports), and the terms \
                 allow {}; raise the task's `clients` and `min_clients`",
                terms.min_reports
            )
        } else if terms.max_reports > max_reports {
            format!(
                "it takes batches of up to {max_reports} reports (--max-reports), and the terms \
                 allow {}; lower the task's `clients`",
                terms.max_reports
            )
        } else if values > max_values {
            format!(
                "it takes reports of up to {max_values} values (--max-values), and these have \
                 {values}; train fewer parameters"
            )
        } else if lasts.is_zero() {
            "the terms have expired by its clock; check both servers' clocks".into()
        } else if lasts > max_expiry.saturating_add(SKEW) {
            format!(
                "it keeps a batch open for up to {} (--max-expiry); lower `helper.expiry`",
                humantime::format_duration(max_expiry)
            )
        } else if max_epsilon.is_some() && terms.sigma == 0 {
            "it releases no exact sum (--max-epsilon); give the task noise".into()
        } else if let Some(most) = max_epsilon.filter(|&most| spent > most) {
            format!(
                "it lets a report cost an epsilon of up to {most} (--max-epsilon), and these cost \
                 {spent:.3}; lower `privacy.epsilon`"
            )
        } else {
            return Ok(());
        };
        Err(Code::Conflict.because(problem))
    }
}
