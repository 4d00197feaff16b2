//! The aggregator's typed errors. A refused request has changed nothing.

/// Why a request was refused. The names are stable from here through HTTP to JavaScript.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Malformed,
    UnsupportedProtocol,
    TooLarge,
    Conflict,
    Late,
    OutOfOrder,
    UnknownTicket,
    UnknownCohort,
    UnknownTask,
    UnknownVersion,
    NotFound,
    SchemaMismatch,
    NoEvaluation,
    NoModel,
    NoStatistics,
    Unauthorized,
    ForbiddenOrigin,
    Timeout,
    RateLimited,
    Unavailable,
}

impl Code {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::UnsupportedProtocol => "unsupported-protocol",
            Self::TooLarge => "too-large",
            Self::Conflict => "conflict",
            Self::Late => "late",
            Self::OutOfOrder => "out-of-order",
            Self::UnknownTicket => "unknown-ticket",
            Self::UnknownCohort => "unknown-cohort",
            Self::UnknownTask => "unknown-task",
            Self::UnknownVersion => "unknown-version",
            Self::NotFound => "not-found",
            Self::SchemaMismatch => "schema-mismatch",
            Self::NoEvaluation => "no-evaluation",
            Self::NoModel => "no-model",
            Self::NoStatistics => "no-statistics",
            Self::Unauthorized => "unauthorized",
            Self::ForbiddenOrigin => "forbidden-origin",
            Self::Timeout => "timeout",
            Self::RateLimited => "rate-limited",
            Self::Unavailable => "unavailable",
        }
    }

    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { code: self, message: crate::abridged(message.into()) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}
