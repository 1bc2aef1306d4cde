//! Judges a finished run by what docs/semantics.md promises.

mod data;
mod errors;
#[path = "../../coherence/linearizable/checker.rs"]
mod linearizable;
pub(crate) mod names;
pub(crate) mod rights;

use crate::history::History;

pub(crate) fn check(history: &History) -> Result<(), String> {
    errors::check(history)?;
    rights::check(history)?;
    for file in &history.files {
        data::check(history, file).map_err(|why| format!("{}: {why}", file.name))?;
    }
    names::check(history).map_err(|why| format!("names: {why}"))
}
