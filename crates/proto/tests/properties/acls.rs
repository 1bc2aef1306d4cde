//! POSIX ACLs against the rules of acl(5).

use std::collections::BTreeMap;

use plait_proto::acl::{self, Acl};
use plait_proto::rights::{Access, Caller, Checked, Credentials};
use plait_proto::{Attr, Body, FsError, Ino, Special, Timestamp};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

const NO_ID: u32 = u32::MAX;
/// Few ids, so that they meet. The file belongs to user 0 and group 0.
const IDS: std::ops::Range<u32> = 0..4;

#[derive(Clone, Debug)]
struct Model {
    owner: u16,
    users: BTreeMap<u32, u16>,
    group: u16,
    groups: BTreeMap<u32, u16>,
    mask: Option<u16>,
    other: u16,
}

fn models() -> impl Strategy<Value = Model> {
    let named = || btree_map(IDS, 0..8_u16, 0..3);
    (any::<[u16; 4]>(), named(), named(), any::<bool>()).prop_map(
        |(bits, users, groups, masked)| {
            let [owner, group, mask, other] = bits.map(|bits| bits & 7);
            let mask = (masked || users.len() + groups.len() > 0).then_some(mask);
            Model { owner, users, group, groups, mask, other }
        },
    )
}

fn xattr(entries: &[(u16, u16, u32)]) -> Vec<u8> {
    let entry = |&(tag, rights, id): &(u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2_u32.to_le_bytes().into_iter().chain(entries.iter().flat_map(entry)).collect()
}

impl Model {
    fn xattr(&self) -> Vec<u8> {
        let mut entries = vec![(0x01, self.owner, NO_ID)];
        entries.extend(self.users.iter().map(|(&id, &rights)| (0x02, rights, id)));
        entries.push((0x04, self.group, NO_ID));
        entries.extend(self.groups.iter().map(|(&id, &rights)| (0x08, rights, id)));
        entries.extend(self.mask.map(|mask| (0x10, mask, NO_ID)));
        entries.push((0x20, self.other, NO_ID));
        xattr(&entries)
    }

    fn acl(&self) -> Acl {
        Acl::parse(&self.xattr()).unwrap().unwrap()
    }

    fn mode(&self) -> u16 {
        self.owner << 6 | self.mask.unwrap_or(self.group) << 3 | self.other
    }

    fn chmod(&mut self, mode: u16) {
        (self.owner, self.other) = (mode >> 6 & 7, mode & 7);
        *self.mask.as_mut().unwrap_or(&mut self.group) = mode >> 3 & 7;
    }

    /// The rights of each entry that may decide for this user.
    fn candidates(&self, uid: u32, gids: &[u32]) -> Vec<u16> {
        let masked = |rights: &u16| rights & self.mask.unwrap_or(7);
        let owning = gids.contains(&0).then_some(&self.group);
        let named = gids.iter().filter_map(|gid| self.groups.get(gid));
        let by_group: Vec<_> = named.chain(owning).map(masked).collect();
        match self.users.get(&uid) {
            _ if uid == 0 => vec![self.owner],
            Some(rights) => vec![masked(rights)],
            None if by_group.is_empty() => vec![self.other],
            None => by_group,
        }
    }
}

fn attr(mode: u16, acl: Option<Acl>) -> Attr {
    let time = Timestamp::default();
    Attr {
        ino: Ino(2),
        mode,
        nlink: 1,
        uid: 0,
        gid: 0,
        project: 0,
        size: 0,
        atime: time,
        mtime: time,
        ctime: time,
        btime: time,
        read: time,
        acl,
        xattr_bytes: 0,
        has_capability: false,
        lost: plait_proto::Stamp(0),
        body: Body::Special(Special::Fifo),
    }
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn an_acl_mirrors_the_mode(mut model in models(), mode in 0..0o10000_u16) {
        let mut acl = model.acl();
        prop_assert_eq!((acl.to_xattr(), acl.mode()), (model.xattr(), model.mode()));
        prop_assert_eq!(acl.is_extended(), model.mask.is_some());
        acl.set_mode(mode);
        model.chmod(mode);
        prop_assert_eq!(acl.to_xattr(), model.xattr());
    }

    #[test]
    fn a_new_inode_gets_no_more_than_both_allow(mut model in models(), asked in 0..0o10000_u16) {
        let (mode, inherited) = model.acl().inherit(asked);
        model.chmod(asked & model.mode());
        prop_assert_eq!(mode, asked & 0o7000 | model.mode());
        prop_assert_eq!(inherited, model.mask.map(|_| model.acl()));
    }

    #[test]
    fn access_is_decided_by_the_first_class_that_matches(
        model in models(), uid in IDS, gids in vec(IDS, 0..3),
    ) {
        let attr = attr(model.mode(), Some(model.acl()).filter(Acl::is_extended));
        for wanted in 1..8 {
            let granted = model.candidates(uid, &gids).iter().any(|r| r & wanted == wanted);
            prop_assert_eq!(acl::permits(&attr, uid, &gids, wanted), granted);
        }
    }

    #[test]
    fn a_caller_without_credentials_gets_only_what_any_groups_would(
        model in models(), uid in IDS, gid in IDS, groups in vec(IDS, 0..4), wanted in 1..8_u16,
    ) {
        let attr = attr(model.mode(), Some(model.acl()).filter(Acl::is_extended));
        let bare = Caller::new(uid, gid);
        let full = bare.clone().with(Credentials { groups, ..Credentials::default() });
        let may = |caller: &Caller| caller.check_access(&attr, wanted).is_ok();
        prop_assert!(!may(&bare) || may(&full));
    }

    #[test]
    fn a_kernel_s_check_counts_only_for_the_inode_that_it_saw(seen in models(), now in models()) {
        let [seen, now] = [seen, now].map(|model| attr(model.mode(), Some(model.acl())));
        let stranger = Caller::new(IDS.end, IDS.end);
        let owner = Checked::Owner { ino: seen.ino, uid: seen.uid, gid: seen.gid };
        let checked = vec![owner, Checked::Access(seen.ino, Access::of(&seen))];
        let vouched = Caller { checked, ..stranger.clone() };
        prop_assert_eq!(vouched.check_owner_or_writer(&seen), Ok(()));
        prop_assume!(seen != now);
        prop_assert_eq!(vouched.check_owner_or_writer(&now), stranger.check_owner_or_writer(&now));
        let given_away = Attr { uid: 1, ..seen };
        prop_assert!(vouched.check_owner(&given_away).is_err());
    }

    #[test]
    fn whatever_parses_is_given_back_unchanged(model in models(), at: usize, byte: u8) {
        let mut bytes = model.xattr();
        let at = at % bytes.len();
        bytes[at] = byte;
        if let Ok(Some(acl)) = Acl::parse(&bytes) {
            prop_assert_eq!(&acl.to_xattr(), &bytes);
        }
        prop_assert!(at % 8 == 4 || at == 0 || Acl::parse(&bytes[..at]).is_err());
    }
}

#[test]
fn malformed_acls_are_refused() {
    let [owner, user, group, mask, other] = [0x01, 0x02, 0x04, 0x10, 0x20].map(|tag| (tag, 4, 1));
    for entries in [
        &[owner, group][..],
        &[group, owner, other],
        &[owner, owner, group, other],
        &[owner, user, group, other],
        &[owner, group, mask, mask, other],
        &[owner, group, other, (0x40, 4, 1)],
        &[owner, group, (0x20, 8, 1)],
    ] {
        assert_eq!(Acl::parse(&xattr(entries)), Err(FsError::Invalid), "{entries:?}");
    }
    let crowd = [&[owner][..], &[user; 600], &[group, mask, other]].concat();
    assert_eq!(Acl::parse(&xattr(&crowd)), Err(FsError::AttributeTooLarge));
    assert_eq!((Acl::parse(&[]), Acl::parse(&xattr(&[]))), (Ok(None), Ok(None)));
}
