//! A native client has no page around it, so nothing holds it back.

pub enum Eligibility {}

impl Eligibility {
    pub async fn hold(&self, _idle: bool) -> Option<String> {
        match *self {}
    }

    pub async fn heard(&self) {
        match *self {}
    }

    pub async fn take_turn(&self) -> bool {
        match *self {}
    }

    pub fn has_turn(&self) -> bool {
        match *self {}
    }

    pub fn is_alone(&self) -> bool {
        match *self {}
    }
}
