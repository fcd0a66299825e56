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
    /// Returns advice if a pattern of those characters could still match no package.
    pub name_advice: fn(&str) -> Option<&'static str>,
    /// A package's name starts with a host, which the registry asks for a package that it does not have.
    pub asks_named_host: bool,
    /// Describes what a request can still carry once a rule lists the packages.
    pub pinned_payload: &'static str,
    /// Describes the same for a rule that has `files` and no `locked`, if the registry has a checksum database.
    pub database_payload: Option<&'static str>,
    /// The path of each of a package's downloads starts with the package's name, right under the registry's
    /// URL.
    pub keeps_files_under_name: bool,
    /// The registry usually serves its downloads from a second host, which a rule must name in `files`.
    pub has_download_host: bool,
    /// The index says when each version was published, which `older` needs.
    pub has_dates: bool,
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

const LISTED_DOWNLOADS: &str = "the choice among listed downloads";

registries! {
    Npm {
        tool: "npm",
        verb: "install",
        name_marks: "_-.@/~",
        name_folding: NameFolding::Exact,
        name_advice: |_| None,
        asks_named_host: false,
        pinned_payload: LISTED_DOWNLOADS,
        database_payload: None,
        keeps_files_under_name: true,
        has_download_host: false,
        has_dates: true,
        usual_lockfile: "package-lock.json",
        manifests: &[("package.json", "package-lock.json")],
    }
    Pip {
        tool: "pip",
        verb: "install",
        name_marks: "_-.",
        name_folding: NameFolding::CaseAndSeparators,
        name_advice: |_| None,
        asks_named_host: false,
        pinned_payload: LISTED_DOWNLOADS,
        database_payload: None,
        keeps_files_under_name: false,
        has_download_host: true,
        has_dates: true,
        usual_lockfile: "requirements.txt",
        manifests: &[("pyproject.toml", "uv.lock")],
    }
    Cargo {
        tool: "cargo",
        verb: "fetch",
        name_marks: "_-.",
        name_folding: NameFolding::Case,
        name_advice: |_| None,
        asks_named_host: false,
        pinned_payload: LISTED_DOWNLOADS,
        database_payload: None,
        keeps_files_under_name: false,
        has_download_host: true,
        has_dates: true,
        usual_lockfile: "Cargo.lock",
        manifests: &[("Cargo.toml", "Cargo.lock")],
    }
    Go {
        tool: "go",
        verb: "fetch",
        name_marks: "_-.~/",
        name_folding: NameFolding::Exact,
        name_advice: |name| {
            (name.contains("...") || name.ends_with('/'))
                .then_some("write a module's path; \"forge.example/acme/*\" is every module under that prefix")
        },
        asks_named_host: true,
        pinned_payload: LISTED_DOWNLOADS,
        database_payload: Some("the choice among listed downloads, and the number of a checksum tile"),
        keeps_files_under_name: false,
        has_download_host: true,
        has_dates: true,
        usual_lockfile: "go.sum",
        manifests: &[("go.mod", "go.sum"), ("go.work", "go.work.sum")],
    }
    Maven {
        tool: "maven",
        verb: "fetch",
        name_marks: "_-.:",
        name_folding: NameFolding::Exact,
        name_advice: |name| {
            let colons = name.matches(':').count();
            (colons > 1 || (colons == 0 && !name.contains('*')) || name.starts_with(':') || name.ends_with(':'))
                .then_some("write GROUP:ARTIFACT with no version; \"com.acme:*\" is all of a group")
        },
        asks_named_host: false,
        pinned_payload: "the choice among listed releases and their files",
        database_payload: None,
        keeps_files_under_name: false,
        has_download_host: false,
        has_dates: false,
        usual_lockfile: "gradle.lockfile",
        manifests: &[("build.gradle", "gradle.lockfile"), ("build.gradle.kts", "gradle.lockfile")],
    }
}
