//! Checks beside a workload.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use plait_harness::setting;

use crate::editing::{edit, up_unchecked};
use crate::*;

struct RaiseOnDrop<'a>(&'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs `watch` while a thread for each mount calls `round` with its mount and a rising number.
/// `watch` can ask how many rounds the slower thread has finished.
pub(crate) fn beside<T>(
    cluster: &Cluster,
    round: impl Fn(usize, u64) + Sync,
    watch: impl FnOnce(&dyn Fn() -> u64) -> T,
) -> T {
    let done = Vec::from_iter(cluster.mounts().iter().map(|_| AtomicU64::new(0)));
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = RaiseOnDrop(&stop);
        for (mount, done) in done.iter().enumerate() {
            let (round, stop) = (&round, &stop);
            scope.spawn(move || {
                let _stop = RaiseOnDrop(stop);
                while !stop.load(Relaxed) {
                    round(mount, done.load(Relaxed));
                    done.fetch_add(1, Relaxed);
                }
            });
        }
        watch(&|| {
            assert!(!stop.load(Relaxed), "the workload has failed");
            done.iter().map(|done| done.load(Relaxed)).min().unwrap()
        })
    })
}

/// Takes files through every state. Most are left alone long enough to settle between turns.
fn churn(top: &Path, mount: usize, round: u64) {
    let mut rng = fastrand::Rng::with_seed(round * 2 + mount as u64);
    let [file, other] = [(); 2].map(|()| top.join(format!("f{mount}-{}", rng.u32(..150))));
    let data = noise(round, [100, 70 * KIB, 300 * KIB][rng.usize(..3)]);
    let open = |path| File::options().create(true).append(true).open(path).unwrap();
    let mut handle = open(file.clone());
    handle.write_all(&data).unwrap();
    match rng.u8(..8) {
        0 => handle.set_len(0).and_then(|()| handle.write_all(&data)).unwrap(),
        1 => handle.set_len(data.len() as u64 / 2).unwrap(),
        2 => fs::remove_file(&file).and_then(|()| handle.write_all(&data)).unwrap(),
        3 => fs::rename(&file, other).unwrap(),
        4 if !other.exists() => fs::hard_link(&file, other).unwrap(),
        5 => {
            let [dir, moved] = ["d", "e"].map(|name| top.join(format!("{name}{mount}")));
            fs::create_dir_all(dir.join("sub")).and_then(|()| fs::rename(dir, &moved)).unwrap();
            fs::rename(&file, moved.join("sub/file"))
                .and_then(|()| fs::remove_dir_all(moved))
                .unwrap();
        }
        6 => {
            let shared = File::options().write(true).open(top.join("shared")).unwrap();
            shared.write_all_at(&data, rng.u64(..8 * MIB as u64)).unwrap();
        }
        _ => handle.sync_all().unwrap(),
    }
}

#[test]
fn a_busy_filesystem_has_no_findings_but_the_true_ones() {
    let cluster = cluster().mounts(2).start();
    let top = cluster.mount(0);
    setstripe(&cluster, "-E 128K -c 1 -S 64K -E -1 -c -1 -S 64K", &top);
    File::create(top.join("shared")).unwrap();
    edit(&cluster, |items| items.attr(1).dir_mut().unwrap().entries += 7);
    up_unchecked(&cluster);
    let length = Duration::from_secs(setting("PLAIT_TEST_FSCK_SECONDS", 6));
    let work = |mount, round| churn(&cluster.mount(mount), mount, round);
    let (checks, most_objects, most_in_use) = beside(&cluster, work, |rounds| {
        eventually("the workload starts", 60, || rounds() > 20);
        fsck(&cluster, &["--patience=0", "--repair"], REPAIRED).expect(&["entry_count /"]);
        let (began, mut checks, mut objects, mut in_use) = (Instant::now(), 0, 0, 0);
        while began.elapsed() < length || rounds() < 200 {
            let other = cluster.plait(["fsck", "--patience=0"]).spawn();
            let check = fsck(&cluster, &["--patience=0", "--repair"], CLEAN).0;
            other.wait().ok();
            checks += 2;
            objects = objects.max(check["objects"].as_u64().unwrap());
            in_use = in_use.max(check["files_in_use"].as_u64().unwrap());
        }
        (checks, objects, in_use)
    });
    eprintln!("{checks} checks saw up to {most_objects} objects, and {most_in_use} files in use");
    assert!(most_objects > 0 && most_in_use > 0);
    fsck(&cluster, &[], CLEAN);
}
