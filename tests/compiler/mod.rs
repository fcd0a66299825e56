//! `aeepc`: checking, building, comparing, importing and exporting policies.

mod command_rules;
mod commands;
mod cost;
mod export;
mod import;
mod import_agents;
mod kubernetes;
mod labels;
mod meaning;
mod modules;
mod private_files;
mod review;
mod signing;
mod stored;
mod tooling;
