//! What can be said of a call from the message alone.

use plait_net::Role;
use plait_proto::admin::{ListObjects, MoveObject, ProbeObjects};
use plait_proto::oss::{
    Alter, Alteration, Destroy, MAX_ITEMS, MAX_PAUSE, Pass, Read, Seek, Snapshot, Stat, Write,
    WriteMode,
};
use plait_proto::{Call, FsError, FsResult, MAX_FILE_BYTES, MAX_PAYLOAD_BYTES, TargetId};

pub(crate) trait ObjectCall: Call {
    fn route(&self) -> (Pass, TargetId);

    /// What the call says that it brings or wants.
    fn payload_bytes(&self) -> u64 {
        0
    }

    /// Refuses what is over a limit, or not for this role.
    fn check(&self, _role: Role) -> FsResult<()> {
        require(self.payload_bytes() <= MAX_PAYLOAD_BYTES as u64, FsError::BadMessage)
    }
}

fn require(condition: bool, otherwise: FsError) -> FsResult<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

fn check_end(end: u64) -> FsResult<()> {
    require(end <= MAX_FILE_BYTES, FsError::FileTooLarge)
}

impl ObjectCall for Read {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.object.target)
    }

    fn payload_bytes(&self) -> u64 {
        self.extent.length.into()
    }
}

impl ObjectCall for Write {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.object.target)
    }

    fn payload_bytes(&self) -> u64 {
        self.extents.iter().map(|extent| u64::from(extent.length)).sum()
    }

    fn check(&self, _role: Role) -> FsResult<()> {
        require(self.extents.len() <= MAX_ITEMS, FsError::BadMessage)?;
        require(self.payload_bytes() <= MAX_PAYLOAD_BYTES as u64, FsError::BadMessage)?;
        require(self.mode == WriteMode::Exclusive || self.extents.len() == 1, FsError::BadMessage)?;
        self.extents.iter().try_for_each(|extent| check_end(extent.end()))
    }
}

impl ObjectCall for Alter {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.object.target)
    }

    fn check(&self, role: Role) -> FsResult<()> {
        match self.how {
            Alteration::Cut(_) => require(role == Role::Admin, FsError::AdminOnly),
            Alteration::Allocate { offset, length } | Alteration::Punch { offset, length } => {
                check_end(offset.saturating_add(length))
            }
        }
    }
}

impl ObjectCall for Stat {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.object.target)
    }
}

impl ObjectCall for Snapshot {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.object.target)
    }

    fn check(&self, _role: Role) -> FsResult<()> {
        require(self.pause <= MAX_PAUSE, FsError::BadMessage)
    }
}

impl ObjectCall for Seek {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.object.target)
    }
}

impl ObjectCall for Destroy {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.target)
    }

    fn check(&self, _role: Role) -> FsResult<()> {
        require(self.objects.len() <= MAX_ITEMS, FsError::BadMessage)
    }
}

impl ObjectCall for ListObjects {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.target)
    }
}

impl ObjectCall for ProbeObjects {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.target)
    }

    fn check(&self, _role: Role) -> FsResult<()> {
        require(self.objects.len() <= MAX_ITEMS, FsError::BadMessage)
    }
}

impl ObjectCall for MoveObject {
    fn route(&self) -> (Pass, TargetId) {
        (self.pass, self.target)
    }

    fn check(&self, _role: Role) -> FsResult<()> {
        require(self.from != self.to, FsError::Invalid)
    }
}
