//! What ordinary programs count on. `contained` runs the same tests without namespaces.

mod names;
mod paths;
mod sharing;
