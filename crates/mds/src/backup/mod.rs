//! Backups of the metadata: taking one while serving, and making a store from one.

mod format;
mod gate;
mod ids;
mod restore;

use std::sync::Arc;

use bytes::Bytes;
use plait_net::Connection;
use plait_proto::admin::{BackupPage, Part};
use plait_proto::{FsError, FsResult, INLINE_BYTES, Ino, Timestamp};

pub use self::format::{Condition, Decoder, Encoder, FormatError, Head, Item, VERSION};
pub(crate) use self::ids::raise_ids_at_first_start;
pub use self::restore::{RestoreError, restore};
use crate::admin::{Pager, read_aside};
use crate::records::{
    self, Count, Counter, Dirent, InlineData, Inode, Phase, Record, Suspicion, Target, Xattr,
    legible,
};
use crate::series::Series;
pub use crate::settings::Setting;
use crate::state::Mds;
use crate::store::{Store, StoreResult};

/// Sent in one call. An item can take a page over this, so pages are cut again to be sent.
const PAGE_BYTES: usize = 512 << 10;

impl Mds {
    /// Leaves out sessions, which end with a restore, and garbage: a promotion lists a generation
    /// as garbage that may be in use a moment later.
    pub(crate) async fn backup(&self, caller: &Connection) -> FsResult<()> {
        let _turn = self.turns.to_back_up()?;
        // Damage that cannot be mended is the best reason to try for a backup.
        let live = self.tables.store.clone();
        drop(read_aside(move || live.scrub()).await);
        let (store, _) = self.tables.snapshot();
        let (fs, taken) = (self.tables.fs, now());
        let counters = store.clone();
        let head = read_aside(move || {
            let count = |counter: Counter| counters.read(&counter).map(|n| n.map(|Count(n)| n));
            let next = |series: Series| count(Counter(series as u8)).map(|n| n.unwrap_or(1));
            Ok(Head {
                fs,
                taken,
                next_ino: next(Series::Inodes)?,
                next_session: next(Series::Sessions)?,
                next_stamp: next(Series::Stamps)?,
            })
        });
        let mut stream = Stream { caller, store, encoder: Encoder::default() };
        stream.encoder.push(&Item::Head(head.await?))?;
        let target = |_: &_, id, Target { uuid, host, addresses, space, tenure }| {
            Ok(Item::Target { id, uuid, host, addresses, space, tenure })
        };
        stream.table(target, |_| None).await?;
        stream.table(|_, _, inode| Ok(inode_item(inode)), |ino| Some((ino, Part::Inode))).await?;
        let name =
            |_: &_, (dir, _), Dirent { name, ino, kind }| Ok(Item::Name { dir, name, ino, kind });
        stream.table(name, |(dir, _)| Some((dir, Part::Names))).await?;
        let data = |store: &Store, ino, whole: InlineData| {
            Ok(Item::Data { ino, bytes: store.patched(ino, whole, INLINE_BYTES)?.into() })
        };
        stream.table(data, |ino| Some((ino, Part::Data))).await?;
        let xattr = |_: &_, (ino, name): (_, Vec<u8>), Xattr(value)| {
            Ok(Item::Xattr { ino, name: name.into(), value: value.into() })
        };
        stream.table(xattr, |(ino, _)| Some((ino, Part::Xattrs))).await?;
        stream.table(|_, _, setting| Ok(Item::Setting(setting)), |_| None).await?;
        stream.encoder.push(&Item::End)?;
        stream.send().await
    }
}

fn now() -> Timestamp {
    plait_host::wall_clock().into()
}

fn inode_item(inode: Inode) -> Item {
    let condition = match inode.phase {
        _ if inode.must_cut => Condition::Shrinking,
        Phase::Settled => Condition::Settled,
        Phase::Measured => Condition::Measured,
        Phase::Writing => Condition::Writing,
    };
    Item::Inode { attr: inode.attr, condition, suspect: inode.suspicion != Suspicion::None }
}

struct Stream<'a> {
    caller: &'a Connection,
    store: Arc<Store>,
    encoder: Encoder,
}

impl Stream<'_> {
    /// `owner` says whose loss a record is that cannot be read. Without one, the backup fails.
    async fn table<R: Record + 'static>(
        &mut self,
        item: fn(&Store, R::Key, R) -> StoreResult<Item>,
        owner: fn(R::Key) -> Option<(Ino, Part)>,
    ) -> FsResult<()> {
        let mut pager = Pager::<R>::new(&self.store);
        while pager.has_more() {
            let store = self.store.clone();
            let page = pager.page(std::mem::take(&mut self.encoder), move |encoder, raw| {
                let item =
                    legible(raw.parse().and_then(|(key, record)| item(&store, key, record)))?;
                let lost =
                    || raw.parse_key().and_then(owner).map(|(ino, part)| Item::Lost { ino, part });
                let pushed = item.or_else(lost).and_then(|item| encoder.push(&item).ok());
                pushed.ok_or_else(|| records::damaged(raw.key))?;
                Ok(encoder.pending_bytes() < PAGE_BYTES)
            });
            self.encoder = page.await?;
            self.send().await?;
        }
        Ok(())
    }

    async fn send(&mut self) -> FsResult<()> {
        let bytes = Bytes::from(self.encoder.take());
        for page in bytes.chunks(2 * PAGE_BYTES) {
            let sent = self.caller.call_with(&BackupPage, &[bytes.slice_ref(page)]).await;
            sent.map_err(|_| FsError::Interrupted)?;
        }
        Ok(())
    }
}
