//! Cuts the long parts of a report down to about a given number of rows. Whatever is left out is counted in
//! a row that stands for it.

pub mod files;
pub mod processes;
pub mod timeline;
