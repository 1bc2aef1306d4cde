//! Chooses calls at random, with a taste for names that exist and for awkward offsets.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{FallocateFlags, OFlags, RenameFlags, XattrFlags};

use super::call::{Bytes, Call, PathCall, SET_TIMES_END, SLOTS, Side, SlotCall};

/// Few, so that the mounts keep meeting.
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const MAX_DEPTH: usize = 3;
/// A page, the small-file limit, stripe units and the ends of components.
const EDGES: [u64; 7] = [0, 4 << 10, 64 << 10, 128 << 10, 256 << 10, 1 << 20, 4 << 20];

pub(super) struct Chooser<'a> {
    pub(super) rng: Rng,
    /// The local directory, which is right by definition.
    pub(super) reference: &'a Path,
}

impl Chooser<'_> {
    pub(super) fn call(&mut self, side: &Side) -> Call {
        let slot = self.rng.usize(..SLOTS);
        if side.is_open(slot) && self.rng.bool() {
            return Call::Slot(slot, self.slot_call());
        }
        let call = self.path_call(slot);
        let makes = matches!(call, PathCall::MakeDirectory | PathCall::Symlink(_));
        let path = match call {
            PathCall::List => self.place().parent().unwrap_or(Path::new("")).into(),
            _ if makes || self.rng.u8(..4) == 0 => self.place(),
            _ => self.existing(),
        };
        Call::Path(path, call)
    }

    fn path_call(&mut self, slot: usize) -> PathCall {
        match self.rng.u8(..100) {
            0..16 => {
                let mut flags =
                    self.pick(&[OFlags::RDONLY, OFlags::RDWR, OFlags::RDWR, OFlags::WRONLY]);
                let extras = [(OFlags::CREATE, 2), (OFlags::APPEND, 4), (OFlags::TRUNC, 6)];
                for (flag, rarity) in extras {
                    flags.set(flag, flags != OFlags::RDONLY && self.rng.u8(..rarity) == 0);
                }
                flags.set(OFlags::EXCL, flags.contains(OFlags::CREATE) && self.rng.u8(..4) == 0);
                PathCall::Open { slot, flags }
            }
            16..25 => PathCall::Put(self.bytes()),
            25..37 => PathCall::Get,
            37..49 => PathCall::Stat,
            49..54 => PathCall::List,
            54..57 => PathCall::MakeDirectory,
            57..61 => PathCall::RemoveDirectory,
            61..70 => PathCall::Unlink,
            70..73 => PathCall::Link(self.place()),
            // Without `..`, no link leads out of the tree.
            73 => PathCall::Symlink(self.pick(&NAMES).into()),
            74..76 => PathCall::ReadLink,
            76..84 => {
                let flags = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
                PathCall::Rename(self.place(), self.pick(&flags))
            }
            84..87 => PathCall::Chmod(self.rng.u32(..0o10000) | 0o700),
            87 => PathCall::Chown(self.rng.u32(61000..61004)),
            88..91 => PathCall::SetTime(SET_TIMES_END.mul_f64(self.rng.f64())),
            91..95 => {
                let value = Bytes { length: self.rng.usize(..200), seed: self.rng.u64(..) };
                let flags = [XattrFlags::empty(), XattrFlags::CREATE, XattrFlags::REPLACE];
                PathCall::SetXattr(self.xattr(), value, self.pick(&flags))
            }
            95..97 => PathCall::RemoveXattr(self.xattr()),
            _ => PathCall::Xattrs,
        }
    }

    fn slot_call(&mut self) -> SlotCall {
        match self.rng.u8(..100) {
            0..12 => SlotCall::Close,
            12..42 => SlotCall::Read { offset: self.offset(), length: self.length() },
            42..72 => SlotCall::Write { offset: self.offset(), bytes: self.bytes() },
            72..80 => SlotCall::Truncate(self.offset()),
            80..87 => {
                let (keep, punch) = (FallocateFlags::KEEP_SIZE, FallocateFlags::PUNCH_HOLE);
                let flags = self.pick(&[FallocateFlags::empty(), keep, keep | punch, keep | punch]);
                SlotCall::Allocate { offset: self.offset(), length: self.length() as u64, flags }
            }
            87..95 => SlotCall::Fstat,
            95..99 => SlotCall::SeekEnd,
            _ => SlotCall::Sync,
        }
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())]
    }

    fn xattr(&mut self) -> &'static str {
        self.pick(&["user.x", "user.y"])
    }

    /// A name, taken or not, in a directory that exists.
    fn place(&mut self) -> PathBuf {
        let mut path = PathBuf::from(self.pick(&NAMES));
        for _ in 1..MAX_DEPTH {
            if self.reference.join(&path).is_dir() && self.rng.u8(..4) > 0 {
                path.push(self.pick(&NAMES));
            }
        }
        path
    }

    fn existing(&mut self) -> PathBuf {
        let reference = self.reference;
        let exists = |path: &PathBuf| fs::symlink_metadata(reference.join(path)).is_ok();
        (0..8).map(|_| self.place()).find(exists).unwrap_or_else(|| self.place())
    }

    /// Mostly low, or files would rarely stay small.
    fn offset(&mut self) -> u64 {
        let reach = self.pick(&[2, 2, 2, 3, 5, EDGES.len()]);
        let (edge, spread) = (self.pick(&EDGES[..reach]), self.pick(&[0, 1, 100, 5000, 40_000]));
        (edge + self.rng.u64(..=2 * spread)).saturating_sub(spread)
    }

    fn length(&mut self) -> usize {
        let most = self.pick(&[10, 300, 5000, 5000, 20_000, 70_000, 300_000]);
        if self.rng.u8(..20) == 0 { 64 << 10 } else { self.rng.usize(1..=most) }
    }

    fn bytes(&mut self) -> Bytes {
        Bytes { length: self.length(), seed: self.rng.u64(..) }
    }
}
