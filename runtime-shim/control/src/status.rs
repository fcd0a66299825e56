//! Asks a sandbox for its status, and formats the amounts in one, for `ps` and `top` alike.

use std::io::ErrorKind;
use std::time::Duration;

use crate::{Client, Directory, Request, Status, VERSION};

/// A supervisor that gives no status for this long is shown as silent.
pub const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// Asks a sandbox for its status, which is silent if none comes in time. Returns `None` if it is not running.
pub fn status(directory: &Directory, name: &str, timeout: Duration) -> Option<Status> {
    let socket = directory.socket(name).to_string_lossy().into_owned();
    match Client::connect(directory, name).ok()?.ask(&Request::Status, timeout) {
        Ok(reply) => reply.sandbox,
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            Some(Status { version: VERSION, name: name.to_owned(), socket, ..Status::default() })
        }
        Err(_) => None,
    }
}

/// Formats an amount of `resource` in the largest unit that fits.
pub fn amount(resource: &str, value: f64) -> String {
    const KIB: f64 = 1024.0;
    let units: &[(&str, f64)] = match resource {
        "time" => &[("h", 3600.0), ("m", 60.0), ("s", 1.0)],
        "memory" | "gpu memory" | "upload" => {
            &[("GiB", KIB * KIB * KIB), ("MiB", KIB * KIB), ("KiB", KIB), ("B", 1.0)]
        }
        "gpu compute" => &[("%", 1.0)],
        _ => return ((value * 100.0).round() / 100.0).to_string(),
    };
    let (unit, size) =
        units.iter().find(|(_, size)| value >= *size).or(units.last()).copied().unwrap_or(("", 1.0));
    format!("{}{unit}", (value / size * 10.0).round() / 10.0)
}
