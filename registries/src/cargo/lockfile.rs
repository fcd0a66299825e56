//! Reads `Cargo.lock`. Only packages whose source is a registry are pinned.

use toml::Value;

use crate::lock::{Lock, Malformed};
use crate::toml_lockfile::{Package, for_each_package};

pub fn cargo(text: &str, lock: &mut Lock) -> Result<(), Malformed> {
    for_each_package(text, "a Cargo.lock", |Package { name, version, source, .. }| {
        let source = source.as_ref().and_then(Value::as_str).unwrap_or_default();
        if let Some(version) =
            version.filter(|_| source.starts_with("registry+") || source.starts_with("sparse+"))
        {
            lock.pin(&name, &version, None);
        }
    })
}
