//! With `PLAIT_TEST_TRACE=info` or `debug`, prints the run's events among the processes' logs.

use std::fmt;

use plait_harness::setting;
use plait_host::Instant;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

struct Clock(Instant);

impl FormatTime for Clock {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        write!(out, "{:8.3} {}", self.0.elapsed().as_secs_f64(), crate::machine::running())
    }
}

pub(crate) fn begin() -> Option<DefaultGuard> {
    let level = setting("PLAIT_TEST_TRACE", LevelFilter::OFF).into_level()?;
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    Some(tracing::subscriber::set_default(log.with_timer(Clock(Instant::now())).finish()))
}
