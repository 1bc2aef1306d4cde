//! What a test needs of the machine. Use as `if !require_root() { return; }`.

use std::io::Write;
use std::path::PathBuf;

/// Returns `met`. If it is false, says that the test is skipped, or fails when `CI=true`.
#[must_use]
#[track_caller]
pub fn require(met: bool, what: &str) -> bool {
    if !met {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "this test needs {what}");
        let thread = std::thread::current();
        // Not `eprintln!`, which the test runner hides when the test passes.
        let test = thread.name().unwrap_or("a test");
        let _ = writeln!(std::io::stderr(), "\nSKIPPED {test}: it needs {what}");
    }
    met
}

#[must_use]
#[track_caller]
pub fn require_root() -> bool {
    require(rustix::process::geteuid().is_root(), "root")
}

#[must_use]
#[track_caller]
pub fn require_tool(name: &str) -> bool {
    require(tool(name).is_some(), &format!("`{name}`, which tests/run installs"))
}

/// Finds a program in `target/tools/bin`, on `$PATH` or in `/usr/sbin`.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::iter::once(crate::repository().join("target/tools/bin"))
        .chain(std::env::split_paths(&path))
        .chain([PathBuf::from("/usr/sbin")])
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
}
