//! How the users and groups of a user namespace relate to those of the filesystem.

use serde::{Deserialize, Serialize};

use crate::quota::Class;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Extent {
    inside: u32,
    outside: u32,
    count: u32,
}

fn translate(id: u32, from: u32, to: u32, count: u32) -> Option<u32> {
    to.checked_add(id.checked_sub(from).filter(|offset| *offset < count)?)
}

/// For users or for groups. The default is that of the mount's own namespace, where ids are as stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap {
    extents: Option<Vec<Extent>>,
    /// What the kernel shows for an id that the namespace does not have.
    overflow: u32,
}

impl IdMap {
    /// From the text of `/proc/PID/uid_map` or `gid_map`.
    pub fn parse(text: &str, overflow: u32) -> Self {
        let extent = |line: &str| {
            let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
            let (inside, outside) = (numbers.next()??, numbers.next()??);
            Some(Extent { inside, outside, count: numbers.next()?? })
        };
        Self { extents: Some(text.lines().filter_map(extent).collect()), overflow }
    }

    /// The filesystem's id for one of the namespace.
    pub fn outward(&self, id: u32) -> Option<u32> {
        let Some(extents) = &self.extents else { return Some(id) };
        extents.iter().find_map(|it| translate(id, it.inside, it.outside, it.count))
    }

    /// The namespace's id for one of the filesystem.
    pub fn inward(&self, id: u32) -> Option<u32> {
        let Some(extents) = &self.extents else { return Some(id) };
        extents.iter().find_map(|it| translate(id, it.outside, it.inside, it.count))
    }

    /// What `stat` gives in the namespace for an id of the filesystem.
    pub fn shown(&self, id: u32) -> u32 {
        self.inward(id).unwrap_or(self.overflow)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMaps {
    pub users: IdMap,
    pub groups: IdMap,
}

impl IdMaps {
    /// Projects are Plait's own, and the same in every namespace.
    pub fn of(&self, class: Class) -> &IdMap {
        static SAME: IdMap = IdMap { extents: None, overflow: 0 };
        match class {
            Class::User => &self.users,
            Class::Group => &self.groups,
            Class::Project => &SAME,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_go_both_ways_and_others_overflow() {
        let map = IdMap::parse("  0  1000  1\n  1  100000  65536\n", 65534);
        let outward = [0, 1, 65536, 65537].map(|id| map.outward(id));
        assert_eq!(outward, [Some(1000), Some(100_000), Some(165_535), None]);
        assert_eq!([1000, 100_001, 0, 1001].map(|id| map.shown(id)), [0, 2, 65534, 65534]);
        assert_eq!(IdMap::default().shown(7), 7);
    }
}
