//! An open file whose every call goes into the history. A call that fails gives `None`.

use std::ops::Range;

use bytes::Bytes;
use plait_client::{Allocation, File, Position, Writer};
use plait_proto::change::{New, Remove};
use plait_proto::lock::{Family, Lock, Mode, Owner};
use plait_proto::rights::Caller;
use plait_proto::size::SizeChange;
use plait_proto::{FsError, FsResult, Ino, Use};

use super::{Mount, make, place};
use crate::history::{CELL_BYTES, Cell, Data, DataCall, Descriptor, Fd, FileId};
use crate::world::{NEVER, Tick};

const STAMP_BYTES: usize = 16;

pub(super) struct Opened<'a> {
    mount: &'a Mount,
    id: FileId,
    fd: Fd,
    file: File,
    since: Tick,
}

fn fill(write: Tick, cells: u64) -> Bytes {
    let stamp = |index: u64| [write.to_le_bytes(), index.to_le_bytes()].concat();
    let cell = |index| stamp(index).repeat(CELL_BYTES as usize / STAMP_BYTES);
    (0..cells).map(cell).collect::<Vec<_>>().concat().into()
}

/// `None` if no write filled it so.
fn decode(cell: &[u8]) -> Option<Cell> {
    let whole = cell.len() == CELL_BYTES as usize
        && cell[STAMP_BYTES..] == cell[..cell.len() - STAMP_BYTES];
    let word = |at: usize| u64::from_le_bytes(cell[at..at + 8].try_into().unwrap());
    whole.then(|| Some((word(0), word(8))).filter(|stamp| *stamp != (0, 0)))
}

impl Mount {
    pub(super) fn name(&self, id: FileId) -> String {
        self.cluster.history.lock().files[id.0].name.clone()
    }

    pub(super) async fn read(
        &self,
        file: &File,
        offset: u64,
        length: u32,
        uncached: bool,
    ) -> FsResult<Vec<Bytes>> {
        let read = || async {
            let hold = self.client.hold_to_read(file, false).await?;
            self.client.read(file, &hold, offset, length, uncached).await
        };
        self.client.giving_way(file, offset..offset + u64::from(length), read).await
    }

    fn new_fd(&self) -> Fd {
        let descriptors = &mut self.cluster.history.lock().descriptors;
        descriptors.push(Descriptor { mount: self.id, locked: None });
        Fd(descriptors.len() - 1)
    }

    async fn open_inode(
        &self,
        id: FileId,
        ino: Ino,
        write: bool,
        since: Tick,
    ) -> Option<Opened<'_>> {
        let file = self.vet(since, self.client.open(ino, write).await)?;
        let fd = self.new_fd();
        self.world().note(format_args!("{:?} opens {id:?} ({ino}) as {fd:?}", self.id));
        Some(Opened { mount: self, id, fd, file, since })
    }

    /// A file that is missing counts as empty.
    pub(super) async fn open(&self, id: FileId, write: bool) -> Option<Opened<'_>> {
        let start = self.begin();
        let found = self.client.lookup(place(Ino::ROOT, &self.name(id))).await;
        let ino = match found.map(|described| described.attr.ino) {
            Err(FsError::NotFound) => {
                let (fd, span) = (self.new_fd(), start..self.world().tick());
                let call = DataCall { fd, span, succeeded: true, what: Data::Stat(0) };
                self.cluster.history.lock().files[id.0].calls.push(call);
                return None;
            }
            found => self.vet(start, found)?,
        };
        self.open_inode(id, ino, write, start).await
    }

    /// Others open it only if it is `public`.
    pub(super) async fn create(&self, public: bool) -> Option<Opened<'_>> {
        let (start, id) = (self.begin(), self.cluster.history.lock().add_file(None));
        let new = make(place(Ino::ROOT, &self.name(id)), New::File(Use::Writing), 0);
        let ino = self.vet(start, self.client.make(new).await)?.ino;
        self.cluster.history.lock().files[id.0].made = public;
        self.open_inode(id, ino, true, start).await
    }
}

impl Opened<'_> {
    pub(super) fn ino(&self) -> Ino {
        self.file.ino()
    }

    /// `call` gets its start, and may give what it has found out in place of `what`.
    async fn record(
        &self,
        what: Data,
        call: impl AsyncFnOnce(Tick) -> FsResult<Option<Data>>,
    ) -> Option<()> {
        let (Self { mount, fd, .. }, start) = (self, self.mount.begin());
        let (world, history) = (mount.world(), &mount.cluster.history);
        world.note(format_args!("{fd:?} begins {what:?}"));
        let index = {
            let calls = &mut history.lock().files[self.id.0].calls;
            calls.push(DataCall { fd: *fd, span: start..NEVER, succeeded: false, what });
            calls.len() - 1
        };
        let result = call(start).await;
        let result = {
            let call = &mut history.lock().files[self.id.0].calls[index];
            (call.span.end, call.succeeded) = (world.tick(), result.is_ok());
            let result = result.map(|found| found.into_iter().for_each(|what| call.what = what));
            world.note(format_args!("{fd:?} ends {:.200}", format!("{:?}", call.what)));
            result
        };
        mount.vet(self.since, result)
    }

    pub(super) async fn watch_size(&self) -> Option<()> {
        self.mount.vet(self.since, self.mount.watch_size(self.ino(), self.fd.0).await)
    }

    /// Without a place it appends.
    pub(super) async fn write(&self, at: Option<u64>, cells: u64, uncached: bool) -> Option<()> {
        let (client, append) = (&self.mount.client, at.is_none());
        let (writer, position) = match at {
            Some(at) => (Writer::Plain, Position::At(at * CELL_BYTES)),
            None => (Writer::Append, Position::End),
        };
        let write = async |start| {
            let hold = client.hold_to_write(&self.file, writer, false).await?;
            let at =
                client.write(&self.file, &hold, position, fill(start, cells), uncached).await?;
            drop(hold);
            let end = at + cells * CELL_BYTES;
            client.announce(self.ino(), SizeChange::Grown(end)).await?;
            if append {
                self.mount.check_sizes(self.ino(), start, end);
            }
            Ok(Some(Data::Write { at: Some(self.in_cells(at)), cells, append, uncached }))
        };
        self.record(Data::Write { at, cells, append, uncached }, write).await
    }

    pub(super) async fn read(&self, at: u64, asked: u64, uncached: bool) -> Option<()> {
        let world = self.mount.world();
        let (offset, length) = (at * CELL_BYTES, (asked * CELL_BYTES) as u32);
        let read = async |_| {
            let bytes = self.mount.read(&self.file, offset, length, uncached).await?.concat();
            let found: Option<_> = bytes.chunks(CELL_BYTES as usize).map(decode).collect();
            if found.is_none() {
                world.fail(format_args!("{:?} read bytes that nobody wrote", self.fd));
            }
            world.absorb(&found);
            Ok(Some(Data::Read { at, asked, found: found.unwrap_or_default() }))
        };
        self.record(Data::Read { at, asked, found: Vec::new() }, read).await
    }

    fn in_cells(&self, bytes: u64) -> u64 {
        if !bytes.is_multiple_of(CELL_BYTES) {
            self.mount.world().fail(format_args!("{:?} has a size of {bytes}", self.fd));
        }
        bytes / CELL_BYTES
    }

    pub(super) async fn size(&self) -> Option<u64> {
        let mut size = 0;
        let stat = async |_| {
            size = self.in_cells(self.mount.client.getattr(self.file.ino()).await?.attr.size);
            Ok(Some(Data::Stat(size)))
        };
        self.record(Data::Stat(0), stat).await.map(|()| size)
    }

    pub(super) async fn truncate(&self, size: u64) -> Option<()> {
        let client = &self.mount.client;
        let truncate = async {
            let change = client.truncate(&self.file, size * CELL_BYTES, false).await?;
            client.announce(self.ino(), change).await
        };
        self.record(Data::Truncate(size), async |_| truncate.await.map(|_| None)).await
    }

    pub(super) async fn punch(&self, cells: Range<u64>) -> Option<()> {
        let bytes = cells.start * CELL_BYTES..cells.end * CELL_BYTES;
        let how = Allocation { zero: true, reserve: false, extend: false };
        let punch = self.mount.client.allocate(&self.file, bytes, how, false);
        self.record(Data::Punch(cells), async |_| punch.await.map(|()| None)).await
    }

    pub(super) async fn fsync(&self) -> Option<()> {
        let fsync = self.mount.client.fsync(&self.file);
        self.record(Data::Fsync, async |_| fsync.await.map(|()| None)).await
    }

    /// Until the descriptor is closed.
    pub(super) async fn lock(&self, family: Family) -> Option<()> {
        let (mount, ino, mode) = (self.mount, self.file.ino(), Some(Mode::Exclusive));
        let lock = Lock {
            ino,
            family,
            owner: self.owner(),
            scope: Default::default(),
            pid: 1,
            first: 0,
            last: u64::MAX,
            mode,
        };
        mount.begin();
        let taken =
            mount.client.set_lock(&self.file, lock, 0, Some(mount.killed.cancelled())).await;
        mount.vet(self.since, taken)?;
        mount.cluster.history.lock().descriptors[self.fd.0].locked = Some(mount.world().tick());
        mount.world().note(format_args!("{:?} has the lock", self.fd));
        Some(())
    }

    fn owner(&self) -> Owner {
        Owner(self.fd.0 as u64)
    }

    pub(super) async fn unlink(&self) -> Option<()> {
        let place = place(Ino::ROOT, &self.mount.name(self.id));
        self.mount.begin();
        match self
            .mount
            .client
            .remove(Remove { place, directory: false, caller: Caller::root() })
            .await
        {
            // A power loss has undone the file.
            Err(FsError::NotFound) => self.mount.vet(self.since, Err(FsError::Stale)),
            removed => self.mount.vet(self.since, removed),
        }
    }

    pub(super) async fn close(self) -> Option<()> {
        self.mount.sizes.closing(self.fd.0);
        let flush = self.mount.client.flush(&self.file, Some(self.owner()));
        let flushed = self.record(Data::Close, async |_| flush.await.map(|()| None)).await;
        self.mount.client.close(&self.file).await;
        flushed
    }
}
