//! What ordinary programs count on. `landlock_only` runs the same tests without namespaces.

mod names;
mod paths;
mod sharing;
