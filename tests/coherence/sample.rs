//! A sample of the scripted cases, short enough for the emulated guest and its older kernel.

use plait_harness::require_root;

use crate::{cluster, script};

#[test]
fn sharing_and_mapping() {
    let sharing = [
        "size-while-open",
        "truncate-and-holes",
        "unlinked-while-open",
        "flock-excludes",
        "explicit-mtime-stays",
    ];
    let sizes = ["every-way-to-read-finds-a-remote-extension", "an-append-ends-at-its-position"];
    let plain = cluster().start();
    script(&plain, "fscheck", &sharing);
    script(&plain, "sizes", &sizes);
    drop(plain);
    let mapping = [
        "stores-show-without-msync",
        "mapped-writers-against-remote-writers",
        "store-past-a-remote-truncation-does-not-grow-the-file",
    ];
    script(&cluster().options("page_cache").start(), "mapping", &mapping);
}

/// Older kernels drop a name whose lookup is refused.
#[test]
fn revocation() {
    if require_root() {
        let cases = [
            "a-refusal-leaves-working-directories-alone",
            "a-refusal-leaves-a-mount-on-a-file-alone",
        ];
        script(&cluster().start(), "revocations", &cases);
    }
}
