//! Lets `?` pass a model's failure on as the client's, with its code. Neither crate knows the other.

pub struct Error(pub covey_client::Error);

impl From<covey_client::Error> for Error {
    fn from(error: covey_client::Error) -> Self {
        Self(error)
    }
}

impl From<covey_model::Error> for Error {
    fn from(error: covey_model::Error) -> Self {
        Self(covey_client::Error::Model { code: error.code().into(), message: error.to_string() })
    }
}

impl From<covey_engine::Error> for Error {
    fn from(error: covey_engine::Error) -> Self {
        covey_model::Error::from(error).into()
    }
}

impl From<Error> for covey_client::Error {
    fn from(Error(error): Error) -> Self {
        error
    }
}
