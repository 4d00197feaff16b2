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
        Refusal { code: self, message: Refusal::abridged(message.into()) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Refusal {
    /// Leaves out the middle of a very long word, and then of a very long message, which may
    /// quote whatever a user sent.
    pub fn abridged(message: String) -> String {
        if message.len() <= WORD.0 {
            return message;
        }
        cut(&String::from_iter(message.split_inclusive(' ').map(|word| cut(word, WORD))), MESSAGE)
    }
}

/// In characters: the most that a word and a message may have, and what stays of each end if they
/// have more. The cause is at one of the ends.
const WORD: (usize, usize) = (300, 80);
const MESSAGE: (usize, usize) = (2000, 400);

fn cut(text: &str, (most, end): (usize, usize)) -> String {
    let mut places = text.char_indices().map(|(at, _)| at);
    match (places.clone().nth(most), places.nth(end), places.nth_back(end - 1)) {
        (Some(_), Some(head), Some(tail)) => format!("{}…{}", &text[..head], &text[tail..]),
        _ => text.into(),
    }
}
