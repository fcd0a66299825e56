//! Knows what each package registry's URLs, index and lockfiles look like.
//!
//! A registry is a row of the table in `aee-vocabulary`, and a folder here with an implementation of
//! [`Registry`]. The gateway, `locked`, `learn` and `verify` know registries only through that trait. Only
//! reading a lockfile touches the disk, and nothing here touches the network.

mod cargo;
mod composed;
mod go;
mod index_page;
mod lock;
mod maven;
mod npm;
mod pip;
mod registry;
mod release;
#[cfg(test)]
mod testing;
mod toml_lockfile;

use aee_vocabulary::RegistryKind;

pub use crate::composed::{Composed, Confirmation, Database, ListFormat};
pub use crate::index_page::IndexPage;
pub use crate::lock::{Error, Lock, MAX_BYTES, Malformed, VersionMatch, package_name};
pub use crate::maven::{Coordinates, Element, Pom};
pub use crate::registry::{
    FetchedPage, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind,
};
pub use crate::release::{FilteredPage, LATEST, Need, Release, whole_package};
pub use crate::toml_lockfile::{MAX_TABLE_BYTES, tables};

pub fn registry(kind: RegistryKind) -> &'static dyn Registry {
    match kind {
        RegistryKind::Npm => &npm::Npm,
        RegistryKind::Pip => &pip::Pip,
        RegistryKind::Cargo => &cargo::Cargo,
        RegistryKind::Go => &go::Go,
        RegistryKind::Maven => &maven::Maven,
    }
}

/// Returns every kind of registry, with its implementation.
pub fn all() -> impl Iterator<Item = (RegistryKind, &'static dyn Registry)> {
    RegistryKind::ALL.iter().map(|&kind| (kind, registry(kind)))
}

impl Lock {
    /// Reads a lockfile of this kind of registry. The file's name says which tool wrote it.
    pub fn read(path: &std::path::Path, kind: RegistryKind) -> Result<Self, Error> {
        let implementation = registry(kind);
        let mut lock = Self::new(path, kind, implementation.version_match());
        implementation.read_lockfile(path, &mut lock).map(|()| lock)
    }
}
