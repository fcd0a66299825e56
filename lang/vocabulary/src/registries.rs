//! The table of package registries.
//!
//! A row gives a registry its words in the language, its name in plans and its Cedar action. What its URLs,
//! index and lockfiles look like is in the crate `aee-registries`, which does not compile until it knows the
//! new row.

use crate::service_row::ServiceRow;

/// What the language and the compiler know of a registry.
pub struct RegistryRow {
    /// The package manager, which is the first word of the action and the service's name in a plan.
    pub tool: &'static str,
    /// The second word of the action.
    pub verb: &'static str,
    /// The characters that a package's name may hold besides ASCII letters and digits.
    pub name_marks: &'static str,
    pub name_folding: NameFolding,
    /// The path of each of a package's downloads starts with the package's name, right under the registry's
    /// URL.
    pub keeps_files_under_name: bool,
    /// The registry usually serves its downloads from a second host, which a rule must name in `files`.
    pub has_download_host: bool,
    /// The lockfile that help messages suggest.
    pub usual_lockfile: &'static str,
    /// Each manifest that people mistake for a lockfile, with the lockfile that they mean.
    pub manifests: &'static [(&'static str, &'static str)],
}

/// Which spellings a registry takes for the same package.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NameFolding {
    Exact,
    /// Case is ignored.
    Case,
    /// Case is ignored, and any run of `-`, `_` and `.` is one `-`, as in PEP 503.
    CaseAndSeparators,
}

macro_rules! registries {
    ($($kind:ident { tool: $tool:literal, verb: $verb:literal, $($field:ident: $value:expr,)* })*) => {
        /// A kind of package registry.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum RegistryKind {
            $($kind,)*
        }

        impl RegistryKind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn row(self) -> &'static RegistryRow {
                match self {
                    $(Self::$kind => &RegistryRow { tool: $tool, verb: $verb, $($field: $value,)* },)*
                }
            }

            pub(crate) fn service_row(self) -> &'static ServiceRow {
                match self {
                    $(Self::$kind => &const { ServiceRow::of_registry($tool, concat!($tool, " ", $verb)) },)*
                }
            }
        }
    };
}

registries! {
    Npm {
        tool: "npm",
        verb: "install",
        name_marks: "_-.@/~",
        name_folding: NameFolding::Exact,
        keeps_files_under_name: true,
        has_download_host: false,
        usual_lockfile: "package-lock.json",
        manifests: &[("package.json", "package-lock.json")],
    }
    Pip {
        tool: "pip",
        verb: "install",
        name_marks: "_-.",
        name_folding: NameFolding::CaseAndSeparators,
        keeps_files_under_name: false,
        has_download_host: true,
        usual_lockfile: "requirements.txt",
        manifests: &[("pyproject.toml", "uv.lock")],
    }
    Cargo {
        tool: "cargo",
        verb: "fetch",
        name_marks: "_-.",
        name_folding: NameFolding::Case,
        keeps_files_under_name: false,
        has_download_host: true,
        usual_lockfile: "Cargo.lock",
        manifests: &[("Cargo.toml", "Cargo.lock")],
    }
}
