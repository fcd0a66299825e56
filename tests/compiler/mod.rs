//! `aeepc`: checking, building, comparing, importing and exporting policies.

mod commands;
mod cost;
mod export;
mod import;
mod meaning;
mod private_files;
mod review;
mod stored;
mod tooling;
