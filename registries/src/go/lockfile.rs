//! Reads `go.sum` and `go.work.sum`.
//!
//! A line whose version ends in `/go.mod` pins only that file, which `go` needs to choose among versions. The
//! version's code stays out unless another line pins it.

use super::{MOD_ONLY, is_module, version};
use crate::lock::{Lock, Malformed};

pub fn go_sum(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    for (number, line) in (1..).zip(text.lines()) {
        match Vec::from_iter(line.split_whitespace())[..] {
            [] => {}
            [module, pin, hash] if is_module(module) && hash.contains(':') => {
                let version = pin.strip_suffix(MOD_ONLY).unwrap_or(pin);
                if !version::is_canonical(version) {
                    return Err(Malformed(format!("line {number} has no version of the form vX.Y.Z")));
                }
                lock.pin(module, &format!("{version}{MOD_ONLY}"), None);
                if pin == version {
                    lock.pin(module, version, None);
                }
            }
            _ => {
                return Err(Malformed(format!("line {number} is not MODULE VERSION HASH, as in a go.sum")));
            }
        }
    }
    Ok(())
}
