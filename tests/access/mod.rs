//! File rules are decided at the access. `landlock_only` runs the same tests without namespaces.

mod checkouts;
mod denials;
mod fidelity;
mod races;
mod verdicts;

/// Every open waits for the broker under this.
const DOTENV: &str = "use std.agent\ndeny read \"./**/.env*\"\n";
