//! Counts the inodes and names of one moment, and says where they disagree. No I/O.
//!
//! It keeps 16 bytes for each file, and about 150 for each directory.

use std::collections::{BTreeMap, BTreeSet};

use plait_proto::admin::{Mismatch, Part, Problem};
use plait_proto::quota::{Ownership, Usage};
use plait_proto::{Attr, Cookie, Ino};

use super::Clue;

/// A name, by where it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub dir: Ino,
    pub cookie: Cookie,
    pub ino: Ino,
}

/// Anything but a directory.
struct File {
    ino: Ino,
    links: u32,
    names: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stored {
    Sound {
        links: u32,
        entries: u64,
        parent: Ino,
    },
    /// It is known only by the names in it.
    #[default]
    Missing,
    /// It may be no directory at all.
    Damaged,
}

#[derive(Default)]
struct Dir {
    stored: Stored,
    name: Option<(Ino, Cookie)>,
    entries: u64,
    subdirectories: u32,
    /// Not all that is in it could be read, so its subdirectories cannot be counted.
    vague: bool,
    /// Where the first climb that came through it began.
    climb: Option<Ino>,
}

/// Takes all inodes in order, then all names, and is then finished.
#[derive(Default)]
pub(super) struct Census {
    files: Vec<File>,
    dirs: BTreeMap<Ino, Dir>,
    dangling: Vec<Link>,
    /// Names in what is no directory.
    misplaced: Vec<Link>,
    /// Further names of directories.
    doubles: Vec<Link>,
    /// One directory of each loop.
    knots: BTreeSet<Ino>,
    damaged: Vec<Clue>,
    usage: BTreeMap<Ownership, Usage>,
}

impl Census {
    pub(super) fn add_inode(&mut self, ino: Ino, attr: &Attr) {
        self.usage.entry(Ownership::of(attr)).or_default().add(attr);
        let links = attr.nlink;
        match attr.dir() {
            Some(dir) => {
                let stored = Stored::Sound { links, entries: dir.entries, parent: dir.parent };
                self.dirs.insert(ino, Dir { stored, ..Dir::default() });
            }
            None => self.files.push(File { ino, links, names: 0 }),
        }
    }

    pub(super) fn add_damaged_inode(&mut self, clue: Clue) {
        self.dirs
            .extend(clue.ino.map(|ino| (ino, Dir { stored: Stored::Damaged, ..Dir::default() })));
        self.damaged.push(clue);
    }

    pub(super) fn add_damaged_name(&mut self, clue: Clue) {
        if let Some(dir) = clue.ino.and_then(|dir| self.dirs.get_mut(&dir)) {
            dir.entries += u64::from(clue.problem != Problem::Lost(Part::Names));
            dir.vague = true;
        }
        self.damaged.push(clue);
    }

    /// The inodes and names that are lost. What follows from that shows once they are given up.
    pub(super) fn losses(&self) -> Vec<Clue> {
        self.damaged.iter().filter(|clue| clue.problem.is_mendable()).cloned().collect()
    }

    fn find_file(&self, ino: Ino) -> Option<usize> {
        self.files.binary_search_by_key(&ino, |file| file.ino).ok()
    }

    pub(super) fn add_name(&mut self, link: Link) {
        if self.find_file(link.dir).is_some() {
            return self.misplaced.push(link);
        }
        self.dirs.entry(link.dir).or_default().entries += 1;
        self.attach(link);
    }

    fn attach(&mut self, link: Link) {
        if let Some(at) = self.find_file(link.ino) {
            return self.files[at].names = self.files[at].names.saturating_add(1);
        }
        let Some(dir) = self.dirs.get_mut(&link.ino) else { return self.dangling.push(link) };
        match (dir.stored, dir.name) {
            _ if link.ino == Ino::ROOT => self.doubles.push(link),
            (Stored::Damaged, _) => {
                dir.name = Some((link.dir, link.cookie));
                self.dirs.entry(link.dir).or_default().vague = true;
            }
            (_, None) => dir.name = Some((link.dir, link.cookie)),
            // Of two names, the one in the directory's recorded parent stays.
            (Stored::Sound { parent, .. }, Some((other, cookie))) if parent == link.dir => {
                dir.name = Some((link.dir, link.cookie));
                self.doubles.push(Link { dir: other, cookie, ..link });
            }
            _ => self.doubles.push(link),
        }
    }

    pub(super) fn finish(&mut self) {
        self.dirs.entry(Ino::ROOT).or_default();
        // Some lead to missing directories, which were not known yet.
        std::mem::take(&mut self.dangling).into_iter().for_each(|link| self.attach(link));
        for ino in Vec::from_iter(self.dirs.keys().copied()) {
            if let Some(parent) = self.name_of(ino).and_then(|link| self.dirs.get_mut(&link.dir)) {
                parent.subdirectories = parent.subdirectories.saturating_add(1);
            }
            self.climb(ino);
        }
    }

    /// Goes up from a directory, to where another climb has been or this one has.
    fn climb(&mut self, from: Ino) {
        let mut ino = from;
        while let Some(dir) = self.dirs.get_mut(&ino) {
            if let Some(climb) = dir.climb {
                return self.knots.extend((climb == from).then_some(ino));
            }
            dir.climb = Some(from);
            let Some((parent, _)) = dir.name else { return };
            ino = parent;
        }
    }

    /// Where the totals that quotas go by are not those of the inodes, if all could be read.
    pub(super) fn miscounts(&self, totals: &BTreeMap<Ownership, Usage>) -> Vec<Clue> {
        if self.dirs.values().any(|dir| dir.stored == Stored::Damaged) {
            return Vec::new();
        }
        let clue = |&owner: &Ownership| {
            let [recorded, found] =
                [totals, &self.usage].map(|all| all.get(&owner).copied().unwrap_or_default());
            let bytes = Mismatch { recorded: recorded.bytes, found: found.bytes };
            let files = Mismatch { recorded: recorded.files, found: found.files };
            (recorded != found).then(|| Clue::new(None, Problem::Usage { owner, bytes, files }))
        };
        let owners = BTreeSet::from_iter(totals.keys().chain(self.usage.keys()));
        owners.into_iter().filter_map(clue).collect()
    }

    pub(super) fn is_file(&self, ino: Ino) -> bool {
        self.find_file(ino).is_some()
    }

    /// Whether the directory's name closes a loop.
    pub(super) fn is_knot(&self, ino: Ino) -> bool {
        self.knots.contains(&ino)
    }

    /// The name that a directory keeps.
    pub(super) fn name_of(&self, ino: Ino) -> Option<Link> {
        self.dirs.get(&ino)?.name.map(|(dir, cookie)| Link { dir, cookie, ino })
    }

    /// In the order for repair: directories exist and count right before names go or come.
    pub(super) fn clues(&self) -> impl Iterator<Item = Clue> + Send {
        let about = |ino, problem| Clue {
            links: Vec::from_iter(self.name_of(ino)),
            ..Clue::new(ino, problem)
        };
        let missing = self.dirs.iter().filter(|(_, dir)| dir.stored == Stored::Missing);
        let missing = missing.map(move |(ino, dir)| {
            about(*ino, Problem::MissingDirectory { entries: dir.entries, links: dir.links() })
        });
        let counts = self.dirs.iter().flat_map(move |(ino, dir)| {
            dir.faults().map(move |problem| match problem {
                Problem::Parent(_) => about(*ino, problem),
                _ => Clue::new(*ino, problem),
            })
        });
        let name =
            |link: &Link, problem| Clue { links: vec![*link], ..Clue::new(link.ino, problem) };
        let doubles = self.doubles.iter().map(move |link| {
            let mut clue = name(link, Problem::ExtraName);
            clue.links.extend(self.name_of(link.ino));
            clue
        });
        let files = self.files.iter().filter_map(|&File { ino, links, names }| {
            let wrong = mismatch(links.into(), names.into())?;
            let problem =
                if names == 0 { Problem::Nameless { links } } else { Problem::LinkCount(wrong) };
            Some(Clue::new(ino, problem))
        });
        let nameless = self.dirs.iter().filter_map(|(ino, dir)| match dir.stored {
            _ if dir.name.is_some() || *ino == Ino::ROOT => None,
            Stored::Damaged | Stored::Sound { links: 0, .. } => None,
            _ => Some(Clue::new(*ino, Problem::Nameless { links: dir.links() })),
        });
        (self.damaged.iter().cloned())
            .chain(missing)
            .chain(counts)
            .chain(self.dangling.iter().map(move |link| name(link, Problem::DanglingName)))
            .chain(self.misplaced.iter().map(move |link| name(link, Problem::ExtraName)))
            .chain(doubles)
            .chain(files)
            .chain(nameless)
            .chain(self.knots.iter().map(move |ino| about(*ino, Problem::Loop)))
    }
}

impl Dir {
    fn links(&self) -> u32 {
        self.subdirectories.saturating_add(2)
    }

    fn faults(&self) -> impl Iterator<Item = Problem> {
        let faults = match self.stored {
            // It was removed, and awaits deletion.
            Stored::Sound { links: 0, .. } if self.name.is_none() => [None, None, None],
            Stored::Sound { links, entries, parent } => [
                mismatch(links.into(), self.links().into())
                    .filter(|_| !self.vague)
                    .map(Problem::LinkCount),
                mismatch(entries, self.entries).map(Problem::EntryCount),
                self.name.and_then(|(dir, _)| mismatch(parent.0, dir.0)).map(Problem::Parent),
            ],
            Stored::Missing | Stored::Damaged => [None, None, None],
        };
        faults.into_iter().flatten()
    }
}

pub(super) fn mismatch(recorded: u64, found: u64) -> Option<Mismatch> {
    (recorded != found).then_some(Mismatch { recorded, found })
}
