//! Requests from the MDS to a client.

use serde::{Deserialize, Serialize};

use crate::call::calls;
use crate::quota::Regime;
use crate::{Attr, Ino, Stamp, Timestamp};

calls! {
    200, Admin: Recall => ();
    201, Admin: Glimpse => Option<Attr>;
    202, Admin: Accessed => ();
    203, Admin: Lost => ();
    204, Admin: NewRegime => ();
    205, Admin: Disallow => ();
}

/// Asks for these grants back. The answer is a [`Return`](crate::mds::Return), which outlives
/// the connection. A recall can overtake its grant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recall {
    pub grants: Vec<(Ino, Stamp)>,
    /// A purge is under way, so the reads that relatime left out are wanted too.
    pub purging: bool,
}

/// Asks the holder of an Exclusive lease for the size and times. `None` if it has no such lease,
/// in which case the MDS has all that there is to know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Glimpse(pub Ino);

/// Another client read these files. A new atime is worth no recall.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accessed(pub Vec<(Ino, Timestamp)>);

/// A server may have lost changes to these inodes. Each comes with its new [`Attr::lost`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lost(pub Vec<(Ino, Stamp)>);

/// A limit on bytes has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewRegime(pub Regime);

/// Asks for the allowances of these files back. The answer is an [`Allow`](crate::quota::Allow).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disallow(pub Vec<Ino>);
