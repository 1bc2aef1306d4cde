//! Inodes and names that disagree.

use std::io::ErrorKind;

use plait_mds::backup::Item;
use plait_proto::{Ino, Kind};
use rustix::fs::{XattrFlags, setxattr};

use crate::editing::{Items, edit, up_unchecked};
use crate::engine::edit_tables;
use crate::*;

const ROOT: u64 = 1;

/// Makes directories, which end in a slash, and files that hold their own paths.
fn make<const N: usize>(top: &Path, paths: [&str; N]) -> [u64; N] {
    paths.map(|path| {
        let full = top.join(path);
        if path.ends_with('/') { fs::create_dir(&full) } else { fs::write(&full, path) }.unwrap();
        ino(&full)
    })
}

fn links(path: &Path) -> u64 {
    path.metadata().unwrap().nlink()
}

#[test]
fn wrong_counts_and_sizes_are_corrected_under_a_mount_that_has_cached_them() {
    let cluster = cluster().oss(1).start();
    let top = cluster.mount(0);
    let [few, many, small, hidden, _, full, outer, inner] = make(
        &top,
        ["few", "many", "small", "hidden/", "hidden/file", "full/", "outer/", "outer/inner/"],
    );
    fs::hard_link(top.join("few"), top.join("outer/few")).unwrap();
    edit(&cluster, |items| {
        items.attr(few).nlink = 1;
        items.attr(many).nlink = 5;
        items.attr(small).size = 2;
        items.attr(hidden).dir_mut().unwrap().entries = 0;
        items.attr(full).dir_mut().unwrap().entries = 3;
        items.attr(outer).nlink = 2;
        items.attr(inner).dir_mut().unwrap().parent = Ino(full);
    });
    up_unchecked(&cluster);
    let look = || {
        let sizes =
            [top.join("small").metadata().unwrap().len(), list(&top.join("hidden")).len() as u64];
        (["few", "many", "outer"].map(|name| links(&top.join(name))), sizes)
    };
    let all = [
        "link_count /few /outer/few",
        "link_count /many",
        "size /small",
        "entry_count /hidden",
        "entry_count /full",
        "link_count /outer",
        "parent /outer/inner",
    ];
    let report = fsck(&cluster, &[], DAMAGED);
    let count = report.expect(&all).about("link_count", many);
    assert_eq!((count["recorded"].as_u64(), count["found"].as_u64()), (Some(5), Some(1)));
    assert_eq!(look(), ([1, 5, 2], [2, 0]));
    assert_eq!(fs::remove_dir(top.join("full")).unwrap_err().kind(), ErrorKind::DirectoryNotEmpty);

    fsck(&cluster, &["--repair"], REPAIRED).expect(&all);
    assert_eq!(look(), ([2, 1, 3], [5, 1]));
    assert_holds(&top.join("small"), b"small");
    fs::remove_dir(top.join("full")).unwrap();
    fsck(&cluster, &[], CLEAN);
}

#[test]
fn what_has_lost_its_name_or_its_inode_is_kept() {
    let cluster = cluster().oss(1).start();
    let top = cluster.mount(0);
    let [a, file, tree, _, void, _, _] = make(
        &top,
        ["a/", "a/file", "a/tree/", "a/tree/leaf", "a/void/", "a/void/kept", "a/void/sub/"],
    );
    let [b, small, large, stays] = make(&top, ["b/", "b/small", "b/large", "b/stays"]);
    let [ring, inside, _, selfish, twice] =
        make(&top, ["ring/", "ring/inside/", "ring/inside/gem", "selfish/", "twice/"]);
    fs::write(top.join("b/large"), noise(1, MIB)).unwrap();
    cluster.settle();
    edit(&cluster, |items| {
        [file, tree, ring, selfish].into_iter().for_each(|ino| items.drop_names(ino));
        [void, small, large].into_iter().for_each(|ino| items.drop_inode(ino));
        items.add_name(inside, "ring", ring);
        items.add_name(selfish, "self", selfish);
        items.add_name(b, "again", twice);
        items.add_name(stays, "under", stays);
        // As if a name had strayed under a file that is lost.
        for item in &mut items.0 {
            match item {
                Item::Name { ino, kind, .. } if ino.0 == void => *kind = Kind::File,
                _ => {}
            }
        }
    });
    up_unchecked(&cluster);
    assert!(list(&top.join("b")).contains(&top.join("b/small")));
    assert!(top.join("b/small").metadata().is_err());
    let all = format!(
        "entry_count /, link_count /, entry_count /a, link_count /a, entry_count /b, \
         unreachable, unreachable, missing_directory /a/void, \
         dangling_name /b/small, stray_data, dangling_name /b/large, orphan_object, \
         extra_name /b/again, extra_name #{stays}/under, \
         unreachable #{ring}/inside/ring, parent #{ring}/inside/ring, \
         entry_count #{ring}/inside, link_count #{ring}/inside, \
         unreachable #{selfish}/self, parent #{selfish}/self, \
         entry_count #{selfish}/self, link_count #{selfish}/self"
    );
    let all = Vec::from_iter(all.split(", "));
    fsck(&cluster, &[], DAMAGED).expect(&all);
    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    let saved = |kind, ino| repair.expect(&all).saved(&cluster, kind, ino);
    assert_holds(&saved("unreachable", file), b"a/file");
    assert_holds(&saved("unreachable", tree).join("leaf"), b"a/tree/leaf");
    assert_holds(&saved("unreachable", ring).join("inside/gem"), b"ring/inside/gem");
    assert_holds(&saved("stray_data", small), b"b/small");
    assert_holds(&saved("orphan_object", large), &noise(1, MIB));
    assert_holds(&top.join("a/void/kept"), b"a/void/kept");
    assert_eq!(list(&top.join("b")), [top.join("b/stays")]);
    assert_eq!([ino(&top), ino(&top.join("a")), ino(&top.join("twice"))], [ROOT, a, twice]);
    let backup = cluster.scratch().join("repaired");
    cluster.plait(["backup"]).arg(&backup).ok();
    let is_void = |item: &Item| matches!(item, Item::Name { ino, kind: Kind::Directory, .. } if ino.0 == void);
    assert!(Items::read(&backup).0.iter().any(is_void));
    fsck(&cluster, &[], CLEAN);
    list(&top).iter().for_each(|dir| fs::remove_dir_all(dir).unwrap());
    fsck(&cluster, &[], CLEAN);
}

#[test]
fn a_record_that_cannot_be_read_costs_nothing_else() {
    let cluster = cluster().oss(1).start();
    let top = cluster.mount(0);
    let [dir, _, file, tagged] = make(&top, ["dir/", "dir/inside", "file", "tagged"]);
    ["file", "tagged"].iter().for_each(|name| fs::write(top.join(name), noise(1, MIB)).unwrap());
    setxattr(top.join("tagged"), "user.a", b"b", XattrFlags::empty()).unwrap();
    cluster.down();
    edit_tables(&cluster, |table| {
        for ino in [dir, file] {
            table("inodes").insert([&b"i"[..], &ino.to_be_bytes()].concat(), b"\x01junk").unwrap();
        }
        let xattr = [&b"x"[..], &tagged.to_be_bytes(), b"user.a"].concat();
        table("blobs").insert(xattr, b"\x01junk").unwrap();
        table("queues").insert([&b"g"[..], &[0; 16]].concat(), b"\x01junk").unwrap();
        table("server").insert(b"c\0", [&[1][..], &99u64.to_le_bytes()].concat()).unwrap();
    });
    cluster.up();
    let lasting = ["damaged_record /dir", "damaged_record /file", "damaged_record"];
    let all = [&lasting[..], &["file_count", "damaged_record /tagged"]].concat();
    fsck(&cluster, &["--repair"], DAMAGED).expect(&all);
    fs::remove_file(top.join("tagged")).unwrap();
    eventually("deletion goes on", 30, || objects_of(&cluster, 0, tagged).is_empty());
    fsck(&cluster, &[], DAMAGED).expect(&lasting);
    assert_holds(&objects_of(&cluster, 0, file)[0], &noise(1, MIB));

    assert_eq!(fs::remove_dir(top.join("dir")).unwrap_err().kind(), ErrorKind::DirectoryNotEmpty);
    let earlier = cluster.scratch().join("backup");
    assert_has(&cluster.plait(["backup"]).arg(&earlier).output().stderr, "has as lost: 2");

    // A record that is nobody's cannot be called lost.
    cluster.down();
    edit_tables(&cluster, |table| table("names").insert(b"n", b"\x01junk").unwrap());
    cluster.up();
    fs::write(&earlier, b"PLAITBAK").unwrap();
    assert_has(&cluster.plait(["backup"]).arg(&earlier).fails(), "a stored record is damaged");
    assert_holds(&earlier, b"PLAITBAK");
    assert_eq!(list(cluster.scratch()), [earlier]);
}
