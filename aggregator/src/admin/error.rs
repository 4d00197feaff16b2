//! Every way in which a call to the admin API fails, each with a stable code.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server's own error. A newer one may use codes that this client does not know.
    #[error("{message} ({code})")]
    Refused { code: String, message: String },
    #[error("{0:#}")]
    Network(anyhow::Error),
    #[error("{0:#}")]
    Protocol(anyhow::Error),
    /// The caller's arguments or files are at fault.
    #[error("{0:#}")]
    Input(anyhow::Error),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Input(error)
    }
}

impl Error {
    pub fn code(&self) -> &str {
        match self {
            Self::Refused { code, .. } => code,
            Self::Network(_) => "network",
            Self::Protocol(_) => "protocol",
            Self::Input(_) => "invalid-options",
        }
    }

    /// Without the code.
    pub fn message(&self) -> String {
        match self {
            Self::Refused { message, .. } => message.clone(),
            _ => self.to_string(),
        }
    }

    /// Says which file the call was about.
    pub(super) fn of(self, file: &str) -> Self {
        match self {
            Self::Refused { code, message } => {
                Self::Refused { code, message: format!("{file}: {message}") }
            }
            Self::Network(error) => Self::Network(error.context(file.to_owned())),
            Self::Protocol(error) => Self::Protocol(error.context(file.to_owned())),
            Self::Input(error) => Self::Input(error.context(file.to_owned())),
        }
    }
}
