//! The directory of a run, and the ranks that meet in it through files.
//!
//! Rank 0 makes the directory, and names it in an invitation that the others find by the job's id.
//! At meeting N each rank R writes `N.R`, and rank 0 answers them all with `N.0`. Files appear by
//! rename, so none is ever seen half written.

use std::cell::Cell;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launch::Launch;
use crate::halt::Halt;
use crate::output::{describe, shown};

const PREFIX: &str = "plait-bench.";
/// Also about how far apart the ranks start.
const POLL: Duration = Duration::from_millis(2);
/// How often a rank shows that it is alive, and looks whether another has failed.
const PULSE: Duration = Duration::from_secs(1);
/// A rank that is silent for this long has died. Longer than NFS caches attributes.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Team {
    launch: Launch,
    halt: Halt,
    dir: PathBuf,
    /// Whoever can write the parent can give that name to another directory.
    pinned: File,
    meetings: Cell<u64>,
    pulse: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// Where the ranks talk, apart from the files that are measured.
fn mailbox(dir: &Path) -> PathBuf {
    dir.join("ranks")
}

fn publish(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension(format!("{:x}", fastrand::u64(..)));
    let written = File::create_new(&draft).and_then(|mut file| file.write_all(text.as_bytes()));
    let published = written.and_then(|()| fs::rename(&draft, path));
    let published = published.inspect_err(|_| drop(fs::remove_file(&draft)));
    published.with_context(|| format!("cannot write {}", shown(path)))
}

fn fetch(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {}", shown(path))),
    }
}

fn pin(dir: &Path) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(dir, flags, Mode::empty())?.into())
}

fn by_descriptor(pinned: &File) -> PathBuf {
    format!("/proc/self/fd/{}", pinned.as_raw_fd()).into()
}

impl Team {
    /// Runs `work` in a new directory in `parent`, which is removed unless `work` succeeds and we are
    /// to `keep` it. All ranks must have the same `settings`.
    pub(super) fn run<T>(
        parent: &Path,
        launch: Launch,
        halt: &Halt,
        (settings, keep): (&str, bool),
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let invitation = parent.join(format!("{PREFIX}job-{}-{}", launch.job, launch.ranks));
        let dir = match launch.rank {
            0 => {
                let dir = parent.join(format!("{PREFIX}{:016x}", fastrand::u64(..)));
                let made = fs::DirBuilder::new().mode(0o700).create(&dir);
                made.with_context(|| format!("cannot make a directory in {}", shown(parent)))?;
                dir
            }
            rank => accept(&invitation, rank, halt)?,
        };
        let pinned = pin(&dir).with_context(|| format!("cannot open {}", shown(&dir)))?;
        ensure!(
            launch.rank != 0 || by_descriptor(&pinned).read_dir()?.next().is_none(),
            "{} was replaced",
            shown(&dir)
        );
        let mut team =
            Self { launch, halt: halt.clone(), dir, pinned, meetings: 0.into(), pulse: None };
        // Those who never came must not be waited for again.
        let mut came = Vec::new();
        let outcome = team.assemble(&invitation, &mut came).and_then(|()| {
            let all = team.gather(&settings.to_owned())?;
            ensure!(all.iter().all(|other| other == settings), "the ranks have different flags");
            work(&team)
        });
        let left = team.leave(&came, outcome.as_ref().err(), keep);
        match (outcome, left) {
            (Err(error), Err(also)) => {
                crate::output::complain(&also);
                Err(error)
            }
            (outcome, left) => left.and(outcome),
        }
    }

    pub(super) fn rank(&self) -> u64 {
        self.launch.rank
    }

    pub(super) fn ranks(&self) -> u64 {
        self.launch.ranks
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn ino(&self) -> io::Result<u64> {
        Ok(self.pinned.metadata()?.ino())
    }

    fn remove(&self) -> io::Result<()> {
        for entry in by_descriptor(&self.pinned).read_dir()? {
            let entry = entry?;
            match entry.file_type()?.is_dir() {
                true => fs::remove_dir_all(entry.path())?,
                false => fs::remove_file(entry.path())?,
            }
        }
        fs::remove_dir(&self.dir)
    }

    fn letter(&self, subject: impl std::fmt::Display, rank: u64) -> PathBuf {
        mailbox(&self.dir).join(format!("{subject}.{rank}"))
    }

    fn assemble(&mut self, invitation: &Path, came: &mut Vec<u64>) -> Result<()> {
        if self.ranks() == 1 {
            return Ok(());
        }
        if self.rank() != 0 {
            return self.start_pulse();
        }
        fs::create_dir(mailbox(&self.dir))?;
        self.start_pulse()?;
        publish(invitation, &self.dir.file_name().unwrap_or_default().to_string_lossy())?;
        let all_came = (1..self.ranks()).try_for_each(|rank| {
            self.wait_for("alive", rank, || self.halt.check())?;
            came.push(rank);
            anyhow::Ok(())
        });
        let withdrawn = fs::remove_file(invitation);
        all_came.and(withdrawn.map_err(Into::into))?;
        publish(&self.letter("welcome", 0), "")
    }

    fn start_pulse(&mut self) -> Result<()> {
        let (alive, halt) = (self.letter("alive", self.rank()), self.halt.clone());
        let failure = mailbox(&self.dir).join("failure");
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || {
            while stopped.recv_timeout(PULSE) == Err(RecvTimeoutError::Timeout) {
                // If this fails for long, the others say so.
                let file = OpenOptions::new().append(true).create(true).open(&alive);
                let _ = file.and_then(|mut file| file.write_all(b"."));
                if let Ok(Some(text)) = fetch(&failure) {
                    halt.fail(&anyhow!(text));
                }
            }
        })?;
        self.pulse = Some((stop, thread));
        Ok(())
    }

    /// Waits for a letter for as long as its writer lives and `go_on` agrees.
    fn wait_for(
        &self,
        subject: impl std::fmt::Display,
        rank: u64,
        go_on: impl Fn() -> Result<()>,
    ) -> Result<String> {
        let (letter, alive) = (self.letter(subject, rank), self.letter("alive", rank));
        let (mut pulses, mut heard) = (None, Instant::now());
        loop {
            if let Some(text) = fetch(&letter)? {
                return Ok(text);
            }
            go_on()?;
            if heard.elapsed() > PATIENCE / 2 {
                let now = alive.metadata().ok().map(|file| file.len());
                ensure!(now.is_some(), "rank {rank} is missing; all must be given one directory");
                ensure!(now != pulses || heard.elapsed() < PATIENCE, "rank {rank} has died");
                if std::mem::replace(&mut pulses, now) != now {
                    heard = Instant::now();
                }
            }
            thread::sleep(POLL);
        }
    }

    /// Returns once every rank has called it: on rank 0 with what each brought, else with nothing.
    pub(super) fn gather<T: Clone + Serialize + DeserializeOwned>(
        &self,
        own: &T,
    ) -> Result<Vec<T>> {
        self.halt.check()?;
        let meeting = self.meetings.replace(self.meetings.get() + 1);
        let wait_for = |rank| self.wait_for(meeting, rank, || self.halt.check());
        if self.rank() != 0 {
            publish(&self.letter(meeting, self.rank()), &serde_json::to_string(own)?)?;
            return wait_for(0).map(|_| Vec::new());
        }
        let mut all = vec![own.clone()];
        for rank in 1..self.ranks() {
            let brought = serde_json::from_str(&wait_for(rank)?);
            all.push(brought.with_context(|| format!("rank {rank} runs another version"))?);
        }
        if self.ranks() > 1 {
            publish(&self.letter(meeting, 0), "")?;
        }
        Ok(all)
    }

    pub(super) fn meet(&self) -> Result<()> {
        self.gather(&()).map(drop)
    }

    fn stop_pulse(&mut self) {
        if let Some((stop, thread)) = self.pulse.take() {
            drop(stop);
            let _ = thread.join();
        }
    }

    fn leave(&mut self, came: &[u64], error: Option<&anyhow::Error>, keep: bool) -> Result<()> {
        let failure = mailbox(&self.dir).join("failure");
        if let Some(error) = error.filter(|_| self.ranks() > 1 && !failure.exists()) {
            let _ = publish(&failure, &format!("rank {}: {}", self.rank(), describe(error)));
        }
        if self.rank() == 0 {
            let wait = |rank: &u64| self.wait_for("left", *rank, || Ok(())).map(drop);
            // Before the welcome nobody has made anything, and nobody will say that it has left.
            let welcomed = self.letter("welcome", 0).exists();
            let all_left = came.iter().filter(|_| welcomed).try_for_each(wait);
            self.stop_pulse();
            if keep && error.is_none() {
                crate::output::note(format!("the files are in {}", shown(&self.dir)));
                let _ = fs::remove_dir_all(mailbox(&by_descriptor(&self.pinned)));
                return all_left;
            }
            let removed = self.remove();
            return removed
                .with_context(|| format!("cannot remove {}", shown(&self.dir)))
                .and(all_left);
        }
        self.stop_pulse();
        let said = publish(&self.letter("left", self.rank()), "");
        // A launcher kills all ranks when one exits with an error, and rank 0 has yet to tidy up.
        let start = Instant::now();
        while error.is_some() && said.is_ok() && self.dir.exists() && start.elapsed() < PATIENCE {
            thread::sleep(POLL);
        }
        said
    }
}

/// Joins the run that the invitation names. One left by a job that was killed leads to no welcome,
/// and is replaced when this job's rank 0 arrives.
fn accept(invitation: &Path, rank: u64, halt: &Halt) -> Result<PathBuf> {
    let (mut joined, mut since) = (None::<PathBuf>, Instant::now());
    loop {
        if let Some(dir) = joined.as_ref().filter(|dir| mailbox(dir).join("welcome.0").exists()) {
            return Ok(dir.clone());
        }
        let name =
            fetch(invitation)?.filter(|name| name.starts_with(PREFIX) && !name.contains('/'));
        if let Some(dir) = name.map(|name| invitation.with_file_name(name))
            && joined.as_ref() != Some(&dir)
            && File::create_new(mailbox(&dir).join(format!("alive.{rank}"))).is_ok()
        {
            (joined, since) = (Some(dir), Instant::now());
        }
        halt.check()?;
        ensure!(
            since.elapsed() < PATIENCE,
            "rank {rank} did not meet the others; all must be given one directory"
        );
        thread::sleep(POLL);
    }
}
