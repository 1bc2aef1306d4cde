//! Where a file's bytes go, and that their space comes back.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use plait_harness::{Cluster, Cmd, Signal, eventually, repository};

use crate::{KIB, MIB, cluster, components, noise, objects_in, setstripe, stored_bytes, target};

/// The one object of each target of a plain layout, in the order of the stripes.
fn stripes(cluster: &Cluster, file: &Path) -> Vec<std::path::PathBuf> {
    let object = |index: &serde_json::Value| {
        let objects = objects_in(&target(cluster, index.as_u64().unwrap() as usize));
        let [object] = objects.try_into().expect("one object on each target");
        object
    };
    components(cluster, file)[0]["targets"].as_array().unwrap().iter().map(object).collect()
}

fn await_empty_targets(cluster: &Cluster, count: usize) {
    let empty = |index| objects_in(&target(cluster, index)).is_empty();
    eventually("the objects are reclaimed", 60, || (0..count).all(empty));
}

#[test]
fn a_striped_file_and_a_source_tree_survive_down_and_up() {
    let cluster = cluster().oss(4).start();
    let (file, data) = (cluster.mount(0).join("striped"), noise(64 * MIB));
    setstripe(&cluster, "-c -1 -S 1M", &file);
    fs::write(&file, &data).unwrap();
    let objects = stripes(&cluster, &file);
    assert_eq!(objects.len(), 4);
    for (stripe, object) in objects.iter().enumerate() {
        let quarter: Vec<_> = data.chunks(MIB).skip(stripe).step_by(4).collect();
        assert!(fs::read(object).unwrap() == quarter.concat(), "stripe {stripe}");
    }

    // Our own sources, with what they lack: links, a large file, odd names and modes.
    let (archive, source) = (cluster.scratch().join("tree.tar"), cluster.scratch().join("tree"));
    let pack = "mkdir \"$2\" && cp -a crates tests examples Cargo.lock \"$2\" && cd \"$2\"
        ln Cargo.lock hard && ln -s crates/proto soft && ln -s nowhere dangling
        head -c 9000001 /dev/urandom >$'caf\\xe9 \\n.bin' && mkdir -m 2750 empty && : >nothing
        tar --format=posix -cf \"$1\" .";
    Cmd::shell(pack).args([&archive, &source]).dir(repository()).ok();
    let tree = |mount| cluster.mount(mount).join("tree");
    fs::create_dir(tree(0)).unwrap();
    Cmd::new("tar").arg("-xpf").arg(&archive).dir(tree(0)).ok();
    let listing = |dir| {
        let find = "find . -printf '%p %y %m %U %G %n %T@ %l\\n' | LC_ALL=C sort";
        Cmd::shell(find).dir(dir).ok()
    };
    let before = listing(tree(0));

    cluster.down();
    assert!(!file.exists() && cluster.try_pid("oss0").is_none());
    cluster.up();
    assert!(fs::read(cluster.mount(1).join("striped")).unwrap() == data);
    assert_eq!(listing(tree(1)), before);
    Cmd::new("tar").arg("--compare").arg("-f").arg(&archive).dir(tree(1)).ok();
    Cmd::new("diff").args(["-r", "--no-dereference"]).args([source, tree(1)]).ok();

    fs::remove_file(&file).unwrap();
    fs::remove_dir_all(tree(1)).unwrap();
    await_empty_targets(&cluster, 4);
}

/// With the first stripe's server stopped, a call that went from target to target would never
/// get to the others.
#[test]
fn one_call_reaches_its_targets_in_parallel() {
    const UNIT: usize = 64 * KIB;
    let cluster = cluster().oss(4).options("data_cache=0,max_dirty=0,read_ahead=0").start();
    let (file, local) = (cluster.mount(0).join("file"), cluster.scratch().join("local"));
    setstripe(&cluster, "-o 0-3 -S 64K", &file);
    fs::write(&file, noise(4 * UNIT)).unwrap();
    let (objects, data) = (stripes(&cluster, &file), noise(4 * UNIT));
    fs::write(&local, &data).unwrap();
    // A descriptor that stays open, so that the MDS has no reason to ask the stopped server.
    let holder =
        Cmd::shell("exec 3<>\"$1\"; printf x >&3; echo open; exec sleep 300").arg(&file).spawn();
    eventually("the file is open", 30, || holder.stdout().contains("open"));
    let in_one_call = |from: &Path, to: &Path, others_served: &dyn Fn(usize) -> bool| {
        cluster.kill("oss0", Signal::STOP);
        let dd = Cmd::shell("exec dd if=\"$1\" of=\"$2\" bs=256K count=1 conv=notrunc");
        let dd = dd.args([from, to]).spawn();
        eventually("the other targets are reached", 10, || (1..4).all(others_served));
        assert!(!dd.has_ended());
        cluster.kill("oss0", Signal::CONT);
        dd.wait().ok();
    };

    in_one_call(&local, &file, &|n| fs::read(&objects[n]).unwrap() == data[n * UNIT..][..UNIT]);

    let bytes_read = |n| {
        let io = fs::read_to_string(format!("/proc/{}/io", cluster.pid(&format!("oss{n}"))));
        io.unwrap().split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let before = [0, 1, 2, 3].map(bytes_read);
    fs::remove_file(&local).unwrap();
    in_one_call(&file, &local, &|n| bytes_read(n) >= before[n] + UNIT);
    assert!(fs::read(&local).unwrap() == data);
}

#[test]
fn holes_read_as_zeros_and_take_no_space() {
    let cluster = cluster().oss(3).start();
    // In each component of the default layout, and across the ends of two.
    let marks = [10, 4 * MIB - 2, 9 * MIB + 1, 256 * MIB - 1, 5 << 30, 1 << 40];
    let size = (1 << 40) + 3 * MIB;
    let file = File::create(cluster.mount(0).join("sparse")).unwrap();
    for mark in marks {
        file.write_all_at(b"mark", mark as u64).unwrap();
    }
    file.set_len(size as u64).unwrap();
    drop(file);

    let check = || {
        let file = File::open(cluster.mount(1).join("sparse")).unwrap();
        let stat = file.metadata().unwrap();
        assert!(stat.len() == size as u64 && stat.blocks() * 512 < MIB as u64, "{stat:?}");
        for mark in marks {
            let start = mark.saturating_sub(3 * MIB);
            let mut found = vec![1; mark + 3 * MIB - start];
            file.read_exact_at(&mut found, start as u64).unwrap();
            let mut expected = vec![0; found.len()];
            expected[mark - start..][..4].copy_from_slice(b"mark");
            assert!(found == expected, "around byte {mark}");
        }
        assert_eq!(file.read_at(&mut [0; 9], size as u64 - 4).unwrap(), 4);
    };
    check();
    cluster.down();
    cluster.up();
    check();
    assert!((0..3).map(|n| stored_bytes(&target(&cluster, n))).sum::<usize>() < MIB);
}

#[test]
fn layouts_are_inherited_and_survive_truncation() {
    let cluster = cluster().oss(3).start();
    let shape = |path: &Path| -> Vec<_> {
        let number = |part: &serde_json::Value, name| part[name].as_u64().map(|n| n as usize);
        let fields = |part| ["end", "stripe_size", "stripe_count"].map(|name| number(&part, name));
        components(&cluster, path).into_iter().map(fields).collect()
    };
    let plain = cluster.mount(0).join("plain");
    fs::write(&plain, "").unwrap();
    let default = shape(&plain);
    assert!(default.len() > 1 && default[0][2] == Some(1), "not progressive: {default:?}");

    let dir = cluster.mount(0).join("dir");
    fs::create_dir(&dir).unwrap();
    setstripe(&cluster, "-E 1M -c 1 -S 256K -E -1 -c 2 -S 128K", &dir);
    let wanted = [[Some(MIB), Some(256 * KIB), Some(1)], [None, Some(128 * KIB), Some(2)]];
    fs::create_dir(cluster.mount(1).join("dir/below")).unwrap();
    let [file, far] = [0, 1].map(|mount| cluster.mount(mount).join("dir/below/file"));
    fs::write(&far, noise(3 * MIB)).unwrap();
    assert_eq!(shape(&file), wanted);

    // Neither the directory's present default nor a new placement may take its place.
    let placed = || Vec::from_iter(components(&cluster, &far).iter().map(|c| c["targets"].clone()));
    let before = placed();
    setstripe(&cluster, "-c 3", &dir.join("below"));
    for length in [2 * MIB + 5, 10, 0, 4 * MIB] {
        let data = noise(length);
        fs::write(&file, &data).unwrap();
        assert!(fs::read(&far).unwrap() == data, "{length} bytes");
        assert_eq!((shape(&far), placed()), (wanted.into(), before.clone()));
    }
    setstripe(&cluster, "-d", &dir);
    fs::write(dir.join("later"), "").unwrap();
    assert_eq!(shape(&dir.join("later")), default);
}

#[test]
fn an_unlinked_file_lives_until_its_last_close() {
    let cluster = cluster().start();
    setstripe(&cluster, "-c -1", &cluster.mount(0));
    let mut data = noise(8 * MIB);
    let path = |mount| cluster.mount(mount).join("file");
    fs::write(path(0), &data).unwrap();
    let writer = File::options().write(true).open(path(0)).unwrap();
    let reader = File::open(path(1)).unwrap();
    let objects = || (0..2).flat_map(|n| objects_in(&target(&cluster, n))).collect::<Vec<_>>();
    let kept = objects();
    fs::remove_file(path(1)).unwrap();
    assert!(!path(0).exists());
    writer.write_all_at(b"after the unlink", data.len() as u64).unwrap();
    data.extend(b"after the unlink");
    drop(writer);

    // Once a file that was deleted later is reclaimed, this one has been passed over.
    fs::write(path(0), noise(2 * MIB)).unwrap();
    assert_eq!(objects().len(), 4);
    fs::remove_file(path(0)).unwrap();
    eventually("the later file is reclaimed", 60, || objects().len() <= 2);
    assert_eq!(objects(), kept);
    let mut found = vec![0; data.len()];
    reader.read_exact_at(&mut found, 0).unwrap();
    assert!(found == data && reader.metadata().unwrap().nlink() == 0);
    drop(reader);
    await_empty_targets(&cluster, 2);
}

#[test]
fn a_server_has_more_objects_in_use_than_it_may_have_descriptors() {
    let cluster = cluster().start();
    cluster.kill("oss0", Signal::TERM);
    Cmd::shell("ulimit -n 100; exec \"$1\" up \"$2\"").args([cluster.binary(), cluster.dir()]).ok();
    setstripe(&cluster, "-c 2 -S 64K", &cluster.mount(0));
    let files = Vec::from_iter((0..300).map(|n| (n.to_string(), noise(200 * KIB))));
    for (name, data) in &files {
        fs::write(cluster.mount(0).join(name), data).unwrap();
    }
    for (name, data) in &files {
        assert!(fs::read(cluster.mount(1).join(name)).unwrap() == *data, "file {name}");
    }
    assert_eq!(objects_in(&target(&cluster, 0)).len(), files.len());
}
