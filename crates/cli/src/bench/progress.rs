//! Progress on standard error: one line redrawn on a terminal, and a line now and then in a log.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::output;

const REDRAW: Duration = Duration::from_millis(250);
const LOG_LINE: Duration = Duration::from_secs(5);
/// Clients that all added to one counter at each operation would measure that counter.
const BATCH: Duration = Duration::from_millis(100);

/// One phase of a run.
pub(super) struct Progress {
    /// `None` shows nothing.
    label: Option<String>,
    unit: &'static str,
    done: Arc<AtomicU64>,
}

/// One task's part of the count.
pub(super) struct Meter {
    done: Arc<AtomicU64>,
    unreported: u64,
    reported_at: Instant,
}

impl Meter {
    pub(super) fn add(&mut self, count: u64, now: Instant) {
        self.unreported += count;
        if now - self.reported_at >= BATCH {
            self.done.fetch_add(std::mem::take(&mut self.unreported), Relaxed);
            self.reported_at = now;
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.done.fetch_add(self.unreported, Relaxed);
    }
}

impl Progress {
    pub(super) fn new(label: Option<String>, unit: &'static str) -> Self {
        Self { label, unit, done: Arc::default() }
    }

    pub(super) fn meter(&self) -> Meter {
        Meter { done: self.done.clone(), unreported: 0, reported_at: Instant::now() }
    }

    pub(super) async fn show_during<T>(&self, work: impl Future<Output = T>) -> T {
        let Some(label) = &self.label else { return work.await };
        let (start, redraws) = (Instant::now(), io::stderr().is_terminal());
        let draw = |text: &str| drop(write!(io::stderr(), "\r\x1b[K{text}"));
        let show = |text: &str| if redraws { draw(text) } else { output::note(text) };
        show(label);
        let mut work = std::pin::pin!(work);
        let pause = if redraws { REDRAW } else { LOG_LINE };
        loop {
            if let Ok(outcome) = tokio::time::timeout(pause, &mut work).await {
                if redraws {
                    draw("");
                }
                return outcome;
            }
            let (done, seconds) = (self.done.load(Relaxed), start.elapsed().as_secs_f64());
            let (unit, rate) = (self.unit, done as f64 / seconds);
            show(&format!("{label}: {seconds:.0} s, {done} {unit}, {rate:.0}/s"));
        }
    }
}
