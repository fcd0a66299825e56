//! Says what happened in a run, from its audit log: as text, as one HTML page, or as JSON.
//!
//! `runs` picks one run's records out of the log, and `report` sums them up in one pass. A [`Report`] holds
//! everything, and is the JSON. The modules under `fold` cut it down to what a person can read, and count
//! what they leave out.
//!
//! The sandbox chose most of the text in a log, and how much of it there is. So nothing here recurses to a
//! depth that the log decides, and all output is escaped in one place for each form.

mod areas;
mod copies;
mod decisions;
mod error;
mod files;
mod fold;
mod gaps;
mod models;
mod network;
mod page;
mod processes;
mod record;
mod report;
mod rollbacks;
mod run;
mod runs;
mod storage;
mod summary;
mod tally;
mod terminal;
#[cfg(test)]
mod tests;
mod timeline;
mod words;

pub use crate::error::ReportError;
pub use crate::report::Report;
pub use crate::runs::Selection;
