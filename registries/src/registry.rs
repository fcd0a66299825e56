//! Defines the trait that a registry implements.
//!
//! A path here is a list of decoded names. A name may hold a slash, which is then sent encoded.

use crate::release::{FilteredPage, Keep, Need, Release};
use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use crate::composed::Composed;
use crate::index_page::IndexPage;
use crate::lock::{Error, Lock, VersionMatch};

/// This is npm's limit on a package's name, which is applied to every registry.
const MAX_NAME_BYTES: usize = 214;
pub(crate) const JSON: &str = "application/json";

/// One kind of package registry. Only downloads are recognised, so nothing can be published.
pub trait Registry: Sync {
    /// Says what a GET or HEAD asks for. Returns `None` if it is no request to this registry.
    fn recognise(&self, request: &RegistryRequest<'_>) -> Option<Wanted>;

    /// Returns the pages that may list a package's files, in the order in which to try them.
    fn index_pages(&self, base: &[String], name: &str) -> Vec<IndexPage>;

    /// Returns each URL that a page of the index vouches for, or `None` if the page cannot be read.
    fn links(&self, page: &FetchedPage<'_>, body: &mut dyn Read) -> Option<Vec<Link>>;

    /// Returns the releases on one of the `index_pages`, or on a `release_page`. Returns `None` if the page cannot
    /// be read.
    fn releases(&self, page: &FetchedPage<'_>, body: &[u8]) -> Option<Vec<Release>>;

    /// Returns one of the `index_pages` with only the releases to keep, in a form that `accept` takes. `url` is
    /// where the page came from.
    fn filter_page(
        &self,
        page: &FetchedPage<'_>,
        body: &[u8],
        request: (&url::Url, &str),
        keep: Keep<'_>,
    ) -> Option<FilteredPage>;

    /// Returns the `Accept` header that gets one of the `index_pages` with its dates.
    fn accept_for_dates(&self) -> &'static str {
        "*/*"
    }

    /// Returns the page that has the date of one version, if the package's page has no dates.
    fn release_page(&self, _base: &[String], _name: &str, _version: &str) -> Option<IndexPage> {
        None
    }

    /// Returns the names of the files, beside the download `file`, that may say what its release needs. The first
    /// that is there is given to `needs`.
    fn metadata_files(&self, _file: &str) -> Vec<String> {
        Vec::new()
    }

    /// Reads one of the `metadata_files` of `package`. Returns `None` if it cannot be read.
    fn needs(&self, _package: &str, _file: &str, _body: &[u8]) -> Option<Vec<Need>> {
        None
    }

    /// Adds the packages that a lockfile pins to `lock`. What comes from git, a path or a workspace is left
    /// out.
    fn read_lockfile(&self, path: &Path, lock: &mut Lock) -> Result<(), Error>;

    /// Returns the `User-Agent` of the requests that the gateway sends in the client's place.
    fn user_agent(&self) -> &'static str;

    /// Says what a request is for `learn`, which knows no registry's URL yet. Returns `None` if it is not
    /// this registry's.
    fn observe(&self, request: &ObservedRequest<'_>) -> Option<Observed>;

    /// Returns whether an observed download is of a version that the registry does not list, so that a rule
    /// with `packages` would refuse it.
    fn is_unlisted(&self, _request: &ObservedRequest<'_>) -> bool {
        false
    }

    /// Returns whether this client must be told of a denial with the status 404. `client` is in lower case.
    fn denies_as_not_found(&self, _client: &str) -> bool {
        false
    }

    /// Returns whether the client makes this kind of request for each prefix of a package's name, to find out
    /// which of them is the package.
    fn probes_parents(&self, _path: &[&str]) -> bool {
        false
    }

    /// Returns how a lockfile's pin selects versions.
    fn version_match(&self) -> VersionMatch {
        VersionMatch::Exact
    }

    /// Returns the page that says where downloads are, if there is one. It is fetched once, and given to
    /// `links`.
    fn settings_page(&self, _base: &[String]) -> Option<IndexPage> {
        None
    }

    /// Whether the content of the settings page says where downloads are.
    fn accepts_settings(&self, _settings: &serde_json::Value) -> bool {
        true
    }

    /// Returns the URL that the settings alone give a download, so that the index need not be asked.
    fn usual_link(&self, _settings: &serde_json::Value, _name: &str, _version: &str) -> Option<String> {
        None
    }

    /// Returns the page that lists all the packages of the index that `page` is in, if this client tries its
    /// next index after a 404 and gives up at a 403.
    fn package_list(&self, _client: &str, _page: &IndexPage) -> Option<IndexPage> {
        None
    }

    /// Reads the page that `package_list` gave, and returns the names as `package_name` gives them. Returns
    /// `None` if it is no such list.
    fn listed_packages(&self, _page: &FetchedPage<'_>, _body: &mut dyn Read) -> Option<HashSet<String>> {
        None
    }

    /// Returns whether the client shows a denial only if it is in JSON.
    fn shows_json_errors(&self) -> bool {
        false
    }

    /// Returns whether the client makes this request by itself and does without it, so that its denial is not
    /// worth showing.
    fn is_chatter(&self, _client: &str, _path: &[&str]) -> bool {
        false
    }
}

/// A request to a registry, or to one of its download hosts.
pub struct RegistryRequest<'a> {
    /// This is the path of the registry's own URL.
    pub base: &'a [String],
    pub path: &'a [&'a str],
    /// This is the part of `path` that follows `base`, if the request is for something under the registry's
    /// URL.
    pub inside: Option<&'a [&'a str]>,
    pub is_on_registry_host: bool,
    /// This is the request's `Accept` header.
    pub accept: &'a str,
}

/// What a request asks a registry for.
#[derive(Debug, PartialEq)]
pub struct Wanted {
    /// The package's name, as `package_name` gives it. A request for the registry's own settings, or for a
    /// page about the whole index, has none.
    pub name: Option<String>,
    pub version: Option<String>,
    pub kind: WantedKind,
}

/// The kind of thing that a request asks for.
#[derive(Debug, PartialEq)]
pub enum WantedKind {
    /// The request is for a page of the index, which the gateway asks for in this one spelling.
    Page(IndexPage),
    /// The request is a download. It holds the path that its name and version alone would give it, if there
    /// is such a path. A request for that very path may be sent without asking the index, so give `None` if
    /// a file's name can be split into a package and a version in more than one way.
    File(Option<Vec<String>>),
    /// The request's path is composed from parts, and it says which of them must be confirmed.
    Composed(Box<Composed>),
    /// The request is about a package, but an install does not make it.
    Other,
}

/// A package's page, as the registry gave it.
pub struct FetchedPage<'a> {
    /// The page's whole path, which starts with that of the registry's URL.
    pub path: &'a [String],
    pub package: &'a str,
    pub is_json: bool,
    /// This is the content of the registry's settings page, or null if it has none.
    pub settings: &'a serde_json::Value,
}

/// A URL that a page of the index vouches for.
#[derive(Debug, PartialEq)]
pub enum Link {
    /// The URL is as the page has it, so it may be relative.
    Written(String),
    /// The URL is this path on the registry's own host.
    Path(Vec<String>),
    /// The written links that follow are relative to this URL, which is not itself vouched for.
    Base(String),
}

/// A request that `learn` has seen.
pub struct ObservedRequest<'a> {
    /// This is the first word of the request's `User-Agent`, in lower case.
    pub client: &'a str,
    /// The method is GET or HEAD.
    pub is_read: bool,
    /// The path has no empty name.
    pub path: &'a [&'a str],
    pub accept: &'a str,
}

/// What `learn` takes a request to be.
#[derive(Debug, PartialEq)]
pub enum Observed {
    /// The client does without it, so it needs no rule.
    Chatter,
    /// It is a download, from a host that may not be the registry's.
    Download,
    /// It goes through the registry to the checksum database on this host.
    Database(String),
    /// The registry's URL is the first `base_length` names of the path.
    Package { base_length: usize, name: Option<String> },
}

impl Observed {
    pub(crate) fn package(base: &[&str], name: &str) -> Self {
        Self::Package { base_length: base.len(), name: Some(name.to_owned()) }
    }
}

/// Returns whether `text` is a short name of ASCII letters, digits and `marks`.
pub(crate) fn is_name(text: &str, marks: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

impl Composed {
    /// `pin` is what a lockfile must pin for this request.
    pub(crate) fn wanted(self, name: Option<String>, pin: Option<String>) -> Wanted {
        Wanted { name, version: pin, kind: WantedKind::Composed(Box::new(self)) }
    }
}
