//! Asking a server for the time. Both kinds of server answer, to either key and without a session.

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::call::calls;

calls! {
    310, Client: GetClock => Timestamp;
}

/// The server's wall clock, read as it answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetClock;
