//! Says when and on what machine a benchmark ran, for the top of its results.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
pub struct Circumstances {
    /// The time at which the run began, in RFC 3339.
    pub began: String,
    pub kernel: String,
    pub processor: String,
    pub cpus: usize,
    /// This is `release` or `debug`.
    pub build: String,
}

impl Circumstances {
    pub fn now() -> Self {
        let system = rustix::system::uname();
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        Self {
            began: format!("{:.0}", jiff::Timestamp::now()),
            kernel: format!(
                "Linux {} {}",
                system.release().to_string_lossy(),
                system.machine().to_string_lossy()
            ),
            processor: model.map_or("an unnamed processor", |(_, name)| name.trim()).to_owned(),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            build: if cfg!(debug_assertions) { "debug" } else { "release" }.to_owned(),
        }
    }
}

impl fmt::Display for Circumstances {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { began, kernel, processor, cpus, build } = self;
        let time = began.replace('T', " at ").replace('Z', " UTC");
        write!(f, "Run on {time} with a {build} build, on {cpus} CPUs of {processor} under {kernel}")
    }
}
