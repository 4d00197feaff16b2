//! Every way in which the client fails, each with a stable code.

use covey_shared::Code;
use covey_shared::encoding::ContributionError;
use covey_shared::evaluation::TallyError;
use covey_shared::secagg::client::Violation;
use covey_shared::statistics::EncoderError;

/// The code of an app's function that failed. A token function is then tried again.
pub const CALLBACK: &str = "callback";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Whatever runs the model failed, or could not read the data for it.
    #[error("{message}")]
    Model { code: String, message: String },
    #[error(transparent)]
    Contribution(#[from] ContributionError),
    #[error(transparent)]
    Tally(#[from] TallyError),
    #[error(transparent)]
    Encoder(#[from] EncoderError),
    #[error("left the cohort: {0}")]
    Violation(#[from] Violation),
    /// The server or its task is weaker than the client's policy.
    #[error("{0}")]
    Policy(String),
    /// The aggregator's own error. A newer one may use codes that this client does not know.
    #[error("{message}")]
    Refused { code: String, message: String },
    #[error("cannot {} {url}: {cause}", if *is_token { "get a token for" } else { "reach" })]
    Network {
        url: String,
        cause: String,
        /// Whether it was the app's token function that failed.
        is_token: bool,
    },
    #[error("the server does not answer as a Covey aggregator does: {0}")]
    Protocol(String),
    #[error("{0}")]
    InvalidOptions(String),
    /// A file, rows or images cannot be read as the task's `[data]` says.
    #[error("{0}")]
    Data(String),
    /// The app's `data` or `token` function failed.
    #[error("{message}")]
    Callback { code: String, message: String },
    #[error("this platform's cryptography failed: {0}")]
    Crypto(String),
    #[error("{0}")]
    Storage(String),
    /// Zeros stood in for `failure`, and the session came to an ordinary end at that version. What a
    /// library does by itself after such an end it must do now too, or the server could tell.
    #[cfg(not(target_arch = "wasm32"))]
    #[error("{failure}")]
    Hidden { failure: Box<Self>, version: u32 },
    /// This and the next end a session as its reason, and are not passed on.
    #[error("{0}")]
    Over(String),
    #[error("the client has spent its privacy budget for this task")]
    BudgetSpent,
    #[error("stopped by the caller")]
    Aborted,
}

/// A function of the TypeScript layer rejects with a code and a message.
#[cfg(target_arch = "wasm32")]
impl From<wasm_bindgen::JsValue> for Error {
    fn from(error: wasm_bindgen::JsValue) -> Self {
        let field = |name: &str| js_sys::Reflect::get(&error, &name.into()).unwrap_or_default();
        let text = |name| field(name).as_string().unwrap_or_default();
        Self::Callback { code: text("code"), message: text("message") }
    }
}

impl From<wasm_split_helpers::SplitLoaderError> for Error {
    /// `js/service.ts` knows which file failed and why, and puts that in place of the message.
    fn from(error: wasm_split_helpers::SplitLoaderError) -> Self {
        Self::Callback { code: "load".into(), message: error.to_string() }
    }
}

impl Error {
    pub fn code(&self) -> &str {
        match self {
            Self::Data(_)
            | Self::Encoder(EncoderError::Records | EncoderError::Strings { .. })
            | Self::Tally(TallyError::Weight)
            | Self::Contribution(ContributionError::NoExamples) => "invalid-data",
            Self::InvalidOptions(_) => "invalid-options",
            Self::Contribution(ContributionError::NotFinite)
            | Self::Tally(TallyError::NotFinite) => "diverged",
            Self::Policy(_) => "policy",
            Self::Violation(_) | Self::Protocol(_) | Self::Encoder(EncoderError::Query(_)) => {
                "protocol"
            }
            Self::Refused { code, .. } | Self::Callback { code, .. } | Self::Model { code, .. } => {
                code
            }
            #[cfg(not(target_arch = "wasm32"))]
            Self::Hidden { failure, .. } => failure.code(),
            // The server may choose the reason, which must not pass for the code of a failure.
            Self::Over(_) => "over",
            Self::Network { is_token: true, .. } => CALLBACK,
            Self::Network { .. } => "network",
            Self::Crypto(_) => "crypto",
            Self::Storage(_) => "storage",
            Self::BudgetSpent => "budget-spent",
            Self::Aborted => "aborted",
        }
    }

    /// Whether the round merely went on without this client, as it may with any honest one.
    pub(crate) fn is_miss(&self) -> bool {
        [Code::Late, Code::UnknownCohort, Code::UnknownTicket]
            .iter()
            .any(|code| code.as_str() == self.code())
    }

    /// Whether training on other data might have succeeded, once the data has been read.
    pub(crate) fn may_depend_on_data(&self) -> bool {
        // Local parameters are stored only if training succeeds.
        matches!(
            self,
            Self::Model { .. } | Self::Contribution(_) | Self::Tally(_) | Self::Storage(_)
        ) || self.code() == "invalid-data"
    }

    pub fn unfitting_tables() -> Self {
        Self::Protocol("its tables do not fit its graph".into())
    }

    pub fn wrong_evaluation() -> Self {
        Self::Protocol("its plan is not for this evaluation".into())
    }

    pub fn unexpected_reply(to: &str) -> Self {
        Self::Protocol(format!("it gave the wrong kind of reply to {to}"))
    }
}
