//! Reads Gradle's lockfiles: `gradle.lockfile`, `buildscript-gradle.lockfile`, `settings-gradle.lockfile`, and
//! the older ones of a single configuration, whose lines have no `=`.

use super::{POM_ONLY, is_package, is_version};
use crate::lock::{Lock, Malformed};

pub fn gradle(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        // The line that starts with `empty=` lists the configurations that have no dependencies.
        if line.is_empty() || line.starts_with('#') || line.starts_with("empty=") {
            continue;
        }
        let release = line.split_once('=').map_or(line, |(release, _configurations)| release);
        let pin = release.rsplit_once(':').filter(|(name, version)| is_package(name) && is_version(version));
        let Some((name, version)) = pin else {
            return Err(Malformed(format!(
                "line {number} is not GROUP:ARTIFACT:VERSION, as in the file that `gradle --write-locks` writes"
            )));
        };
        lock.pin(name, version, None);
        lock.pin(name, &format!("{version}{POM_ONLY}"), None);
    }
    Ok(())
}
