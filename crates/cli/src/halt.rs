//! Ending a run early, on a signal or a failure, so that it can still finish the step that it is in.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};

use crate::output::{self, Outcome, describe};

/// Tools often signal twice; a person who has lost patience takes longer.
const ECHO: Duration = Duration::from_secs(1);

enum Reason {
    Signal { exit_code: u8 },
    Failure(String),
}

/// The first reason given is the one that counts.
#[derive(Clone, Default)]
pub(crate) struct Halt(Arc<OnceLock<Reason>>);

fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| (mask >> (kind.as_raw_value() - 1)) & 1 == 1)
}

impl Halt {
    /// Call it inside a runtime. A second signal ends the process at once, with `advice`.
    pub(crate) fn on_signals(advice: &'static str) -> Result<Self> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // Under `nohup` a hang-up is meant to change nothing.
        let hang_up = Some(SignalKind::hangup()).filter(|kind| !is_ignored(*kind));
        let mut hang_up = hang_up.map(signal).transpose()?;
        let halt = Self::default();
        let reason = halt.0.clone();
        tokio::spawn(async move {
            let mut first = None;
            loop {
                let exit_code = tokio::select! {
                    _ = interrupt.recv() => 130,
                    _ = terminate.recv() => 143,
                    Some(()) = async { hang_up.as_mut()?.recv().await } => 129,
                };
                let _ = reason.set(Reason::Signal { exit_code });
                if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
                    output::note(format!("stopped at once; {advice}"));
                    std::process::exit(exit_code.into());
                }
            }
        });
        Ok(halt)
    }

    pub(crate) fn fail(&self, error: &anyhow::Error) {
        let _ = self.0.set(Reason::Failure(describe(error)));
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.0.get() {
            None => Ok(()),
            Some(Reason::Signal { exit_code }) => {
                Err(anyhow::Error::from(Outcome(*exit_code)).context("stopped by a signal"))
            }
            Some(Reason::Failure(text)) => bail!("{text}"),
        }
    }
}
