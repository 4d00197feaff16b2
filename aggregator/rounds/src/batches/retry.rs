//! Why the helper has not done something, and when to ask it again.

use std::time::Duration;

use crate::record::HelperState;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A refusal lasts until somebody changes a setting.
const LONGEST_PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(15);

/// The text is the helper's error, which names the cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HelperFault {
    Away(String),
    Refused(String),
}

impl HelperFault {
    pub fn state(&self) -> HelperState {
        match self {
            Self::Away(_) => HelperState::Away,
            Self::Refused(_) => HelperState::Refusing,
        }
    }

    pub fn text(&self) -> &str {
        let (Self::Away(text) | Self::Refused(text)) = self;
        text
    }
}

#[derive(Default)]
pub struct Retry {
    /// Of the last attempt.
    pub fault: Option<HelperFault>,
    /// When the first of the attempts that have failed in a row did.
    pub since: Duration,
    /// The next one is due then.
    pub at: Duration,
    pause: Duration,
}

impl Retry {
    pub fn fail(&mut self, fault: HelperFault, now: Duration) {
        let longest = match fault {
            HelperFault::Away(_) => LONGEST_PAUSE,
            HelperFault::Refused(_) => LONGEST_PAUSE_AFTER_REFUSAL,
        };
        let pause = (self.pause * 2).clamp(FIRST_PAUSE, longest);
        let since = if self.fault.is_some() { self.since } else { now };
        *self = Self { fault: Some(fault), since, at: now + pause, pause };
    }
}
