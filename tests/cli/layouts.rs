//! `plait setstripe` and `plait getstripe`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::{assert_has, cluster, refused, script};

#[test]
fn layouts_of_files() {
    let cluster = cluster().oss(4).mounts(2).start();
    let run = |line: &str| script(&cluster, &format!("cd mnt0; {line}"));
    let values = "plait setstripe -c -1 -S 128 -i 2 all; plait setstripe --ost 3,0-1 listed
                  plait setstripe --stripe-count=9 many; plait setstripe -c 0 default
                  cd ../mnt1; plait getstripe -c -S -i all; plait getstripe -i listed
                  plait getstripe -c listed many default";
    assert_eq!(run(values).ok(), "4 131072 2\n3\n3\n4\n1\n");

    run("echo small >all").ok();
    assert_has(&run("plait getstripe all").ok(), &["on the MDS", "lmm_stripe_count:   4"]);
    refused(run("plait setstripe -c 1 all"), &["already has data"]);
    assert_eq!(run("cat all").ok(), "small\n");
    run("touch empty; plait setstripe -c 3 empty; test $(plait getstripe -c empty) = 3").ok();

    let text = run("head -c 1M /dev/urandom >all; sync all; plait getstripe all").ok();
    assert_has(&text, &["lmm_stripe_size:    131072", "lmm_stripe_offset:  2", "obdidx"]);
    assert!(!text.contains("on the MDS"), "{text}");
    let file = &run("plait getstripe --json all").json()[0];
    assert_eq!((&file["data"], &file["size"]), (&json!("objects"), &json!(1 << 20)));
    let objects = file["components"][0]["objects"].as_array().unwrap();
    assert_eq!(Vec::from_iter(objects.iter().map(|object| &object["bytes"])), [256 << 10; 4]);

    let grow = "plait setstripe -E 1M -c 1 -S 64k -E 4M -c 2 -E -1 -c -1 -S 1M grows
                for size in 0 1M 1025K 5M; do truncate -s $size grows; plait getstripe -cS grows; done";
    assert_eq!(run(grow).ok(), "1 65536\n1 65536\n2 65536\n4 1048576\n");
}

#[test]
fn defaults_of_directories() {
    let cluster = cluster().start();
    let run = |line: &str| script(&cluster, &format!("cd mnt0; {line}"));
    let inherit = "mkdir d; plait setstripe -c -1 -S 2M d; mkdir d/sub; touch d/f d/sub/g
                   ln -s .. d/link; mkfifo d/fifo; plait getstripe -cr d";
    assert_eq!(run(inherit).ok(), "-1 d\n2 d/f\n-1 d/sub\n2 d/sub/g\n");
    let paths = |flags: &str| {
        let reports = run(&format!("plait getstripe --json {flags} d")).json();
        Vec::from_iter(reports.as_array().unwrap().iter().map(|report| report["path"].clone()))
    };
    assert_eq!(paths("-d"), ["d"]);
    assert_eq!(paths(""), ["d", "d/f", "d/sub"]);
    refused(run("plait setstripe -d d/f"), &["for directories"]);
    refused(run("plait setstripe -i 9 d"), &["no target 9"]);

    let dropped = run("plait setstripe -d d; touch d/later; plait getstripe --json -d d").json();
    assert_eq!(dropped[0]["filesystem_default"], true);
    assert_eq!(run("plait getstripe -S d/later d/f").ok(), "1048576\n2097152\n");
}

#[test]
fn odd_names_stay_text_and_a_closed_pipe_is_quiet() {
    let cluster = cluster().start();
    let odd = cluster.mount(0).join(OsStr::from_bytes(b"a\n\x1b[2J\xc2\x9b\xff"));
    fs::write(&odd, "data").unwrap();
    let is_text = |text: &str| !text.chars().any(|c| c.is_control() && c != '\n');
    let listing = script(&cluster, "plait getstripe -r mnt0").ok();
    assert_has(&listing, &[r"mnt0/a\n\x1b[2J\xc2\x9b\xff"]);
    let json = || cluster.plait(["getstripe", "--json"]).arg(&odd);
    assert!(json().json()[0]["path_hex"].as_str().unwrap().ends_with("610a1b5b324ac29bff"));
    let errors = [&["setstripe", "-c", "1"][..], &["stats", "."], &["format", "mds"], &["down"]];
    let errors = errors.map(|args| cluster.plait(args).arg(&odd).fails());
    for text in [listing, json().ok()].into_iter().chain(errors) {
        assert!(is_text(&text), "{text:?}");
    }

    for command in ["getstripe -r mnt0", "df mnt0", "status", "stats --json mnt0"] {
        // The FIFO's only reader is closed before the command starts.
        let pipe = "mkfifo $SCRATCH/pipe; exec 4<>$SCRATCH/pipe 3>$SCRATCH/pipe 4<&-";
        let closed = format!("{pipe}; rm $SCRATCH/pipe; exec plait {command} >&3");
        let output = script(&cluster, &closed).output();
        assert_eq!((output.status.code(), &*output.stderr), (Some(141), ""), "{output}");
    }
}
