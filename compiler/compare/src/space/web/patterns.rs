//! Turns each service's URLs, verbs and names into formulas.
//!
//! Servers read a path in several ways. What lets a request pass must match *surely*, in all of them, and
//! what stops one need only match in one.

use std::sync::LazyLock;

use aee_lang::{
    Glob, Host, METHODS, MODEL_API_VERSIONS, ModelEndpoint, Name, NameFolding, Segment, Service, Url,
};

use crate::logic::{
    Atom, Formula, HostRole, Normalization, Pattern, RequestPart, all, any, atom, flag, text,
};
use crate::space::network;

/// In a step's tail, this stands for the name of the request's model.
const MODEL_MARK: &str = "*";

/// This lists each model endpoint, with its path as the tail of an [`HttpStep`], and the same after `/v1`.
static MODEL_TAILS: LazyLock<Vec<(&ModelEndpoint, String, String)>> = LazyLock::new(|| {
    let with_tails = |endpoint: &'static ModelEndpoint| {
        let tail = format!("\0{}", endpoint.path_for(MODEL_MARK).join("\0"));
        let versioned = format!("\0v1{tail}");
        (endpoint, tail, versioned)
    };
    ModelEndpoint::ALL.iter().map(with_tails).collect()
});

/// A restriction covers a model API under every version, and under none.
const RESTRICTING_SPELLINGS: [VersionSpelling; 5] = {
    use VersionSpelling::{AsWritten, AtVersion, PlusVersion};
    let [first, second, third] = MODEL_API_VERSIONS;
    [AsWritten, PlusVersion, AtVersion(first), AtVersion(second), AtVersion(third)]
};

/// A kind of inspected request.
#[derive(Clone, Copy, PartialEq)]
pub struct RequestShape {
    pub service: Service,
    /// This is the kind of an MCP request, such as `tool`. It is empty for other services.
    pub kind: &'static str,
    pub is_stdio: bool,
    /// The request goes to a host that `files` names.
    pub is_download_host: bool,
}

/// One of the HTTP requests that a request is made of.
#[derive(Clone, Copy)]
pub struct HttpStep {
    /// The method is empty where the request chooses it.
    pub method: &'static str,
    /// The client adds this to the end of the service's URL, as git may add `.git`.
    pub suffix: &'static str,
    /// This follows the path of the service's URL.
    pub tail: &'static str,
    /// This takes the place of `tail` if the URL has no path.
    tail_at_root: &'static str,
    /// A push opens with a request that names no ref.
    pub is_handshake: bool,
    /// The service also lets this through, though no request's phrase stands for it.
    pub is_beside: bool,
}

/// A way to read a model API's URL, which may be named with or without its version.
#[derive(Clone, Copy)]
pub enum VersionSpelling {
    AsWritten,
    PlusVersion,
    /// A version is added unless the URL already ends in one.
    PlusFirstVersion,
    /// The request is read with this version, in place of its own if it has one.
    AtVersion(&'static str),
}

/// Returns the index key of a URL pattern. The start of its path is included only if its host has no
/// wildcard.
pub fn key(url: &Url) -> String {
    let host = network::key(&url.endpoint.host);
    let is_one = host.ends_with('/');
    url.stem().iter().filter(|_| is_one).fold(host, |key, name| key + name + "/")
}

/// Returns whether `verbs` include `method`. `ANY` and `GET` include a WebSocket upgrade only in a
/// restriction.
pub fn names_method(verbs: &[&str], method: &str, grants: bool) -> bool {
    verbs.iter().any(|verb| match (*verb, method) {
        ("ANY" | "GET", "WEBSOCKET") => !grants,
        _ => *verb == method || *verb == "ANY",
    })
}

fn matches_normalized(part: &RequestPart, pattern: &str, normalization: Normalization) -> Formula {
    text(part.clone(), Pattern::written(pattern, normalization))
}

fn matches_exactly(part: &RequestPart, pattern: &str) -> Formula {
    matches_normalized(part, pattern, Normalization::default())
}

/// Returns the formula that `part` and then `tail` match `pattern`: in every reading if `surely`, and
/// otherwise in some.
fn path_matches(part: &RequestPart, pattern: &[Segment], tail: &'static str, surely: bool) -> Formula {
    // A tail that names the model is matched from its end, one name at a time.
    if let Some((before, last)) = tail.rsplit_once('\0').filter(|_| tail.contains(MODEL_MARK)) {
        let Some(method) = last.strip_prefix(MODEL_MARK) else {
            return any(paths_before(pattern, last, surely)
                .into_iter()
                .map(|start| path_matches(part, start, before, surely)));
        };
        return match pattern.split_last() {
            Some((Segment::AnyDepth, start)) => {
                any([path_matches(part, pattern, before, surely), path_matches(part, start, tail, surely)])
            }
            Some((name, start)) => all([
                path_matches(&RequestPart::Name, std::slice::from_ref(name), method, surely),
                path_matches(part, start, before, surely),
            ]),
            None => any([]),
        };
    }
    let read = |splits, trims| {
        let normalization = Normalization { ignores_case: !surely, splits, trims, tail, covers_from: None };
        text(part.clone(), Pattern::new(pattern, normalization))
    };
    match surely {
        true => all([false, true].map(|splits| read(splits, false))),
        false => any([(false, false), (true, false), (false, true), (true, true)].map(|(a, b)| read(a, b))),
    }
}

fn verb_among(verbs: &[&str], accepts: impl Fn(&str) -> bool) -> Formula {
    let bits = verbs.iter().enumerate().filter(|(_, verb)| accepts(verb)).map(|(bit, _)| 1 << bit);
    atom(RequestPart::Verb, Atom::Among(bits.sum()))
}

impl HttpStep {
    /// This is the request as its own service's rules see it, with no method and nothing added to its path.
    pub const BARE: Self = Self::new("", "");

    const fn new(method: &'static str, tail: &'static str) -> Self {
        Self { method, suffix: "", tail, tail_at_root: tail, is_handshake: false, is_beside: false }
    }

    fn with_tail(self, part: &RequestPart, matches: impl Fn(&'static str) -> Formula) -> Formula {
        if self.tail == self.tail_at_root {
            return matches(self.tail);
        }
        any([
            all([!matches_exactly(part, ""), matches(self.tail)]),
            all([matches_exactly(part, ""), matches(self.tail_at_root)]),
        ])
    }

    /// Returns the formula that this step's URL matches `url`: in every reading if `surely`, and otherwise in
    /// some.
    pub fn url(self, part: &RequestPart, url: &Url, surely: bool) -> Formula {
        let path = self.with_tail(part, |tail| path_matches(part, &url.path, tail, surely));
        let role = if !surely && url.endpoint.host == Host::Any { HostRole::Mention } else { HostRole::Url };
        all([
            network::endpoint_matches(&url.endpoint, role),
            all(surely.then(|| flag(RequestPart::Secure, url.secure))),
            path,
        ])
    }

    /// Returns what follows the service's URL in a request to `model`, for a step that is beside the others.
    pub fn tail_for(self, model: &str) -> String {
        self.tail.replace(MODEL_MARK, model.trim_start_matches('\0'))
    }

    pub fn method(self, accepts: &dyn Fn(&str) -> bool) -> Formula {
        match self.method {
            "" => verb_among(METHODS, accepts),
            method if accepts(method) => all([]),
            _ => any([]),
        }
    }

    pub fn path_like(self, part: &RequestPart, glob: &Glob) -> Formula {
        self.with_tail(part, |tail| {
            text(
                part.clone(),
                Pattern::like("", glob, Normalization { splits: true, tail, ..Normalization::default() }),
            )
        })
    }
}

impl VersionSpelling {
    pub fn url(self, url: &Url, surely: bool) -> Formula {
        let ends_in = |end: &str| matches_exactly(&RequestPart::Path, &format!("/**/{end}"));
        let at =
            |path: Vec<Segment>| HttpStep::BARE.url(&RequestPart::Path, &Url { path, ..url.clone() }, surely);
        let plus_version = |path: &[Segment]| {
            any(MODEL_API_VERSIONS.map(|version| {
                all([at([path, &[Segment::Name(Glob(vec![version.to_owned()]))]].concat()), ends_in(version)])
            }))
        };
        match self {
            Self::AsWritten => at(url.path.clone()),
            Self::PlusVersion => plus_version(&url.path),
            Self::PlusFirstVersion => {
                let twice = MODEL_API_VERSIONS.map(|first| ends_in(&format!("{first}/*")));
                all([plus_version(&url.path), !any(twice)])
            }
            Self::AtVersion(version) => {
                any(paths_before(&url.path, version, surely).into_iter().map(|path| {
                    any([all([at(path.to_vec()), !any(MODEL_API_VERSIONS.map(ends_in))]), plus_version(path)])
                }))
            }
        }
    }
}

/// Returns the patterns of the paths that match `pattern` once `name` is added to them.
fn paths_before<'a>(pattern: &'a [Segment], name: &str, surely: bool) -> Vec<&'a [Segment]> {
    let folded = |glob: &Glob| Glob(glob.0.iter().map(|piece| piece.to_ascii_lowercase()).collect());
    match pattern.split_last() {
        Some((Segment::AnyDepth, start)) => [vec![pattern], paths_before(start, name, surely)].concat(),
        Some((Segment::Name(glob), start)) if glob.matches(name) || !surely && folded(glob).matches(name) => {
            vec![start]
        }
        Some((Segment::Name(_), _)) | None => Vec::new(),
    }
}

impl RequestShape {
    /// Returns the steps of each way to make the request.
    pub fn variants(self) -> Vec<Vec<HttpStep>> {
        let git = |suffix, refs, pack| {
            let is_handshake = self.service == Service::GitPush;
            vec![
                HttpStep { suffix, ..HttpStep::new("POST", pack) },
                HttpStep { is_handshake, ..HttpStep::new("GET", refs) },
            ]
        };
        let post = |tail, tail_at_root| vec![HttpStep { tail_at_root, ..HttpStep::new("POST", tail) }];
        match self.service {
            Service::Http => vec![vec![HttpStep::BARE]],
            Service::GitPush if self.is_download_host => vec![vec![HttpStep::new("PUT", "")]],
            Service::Registry(_) => vec![vec![HttpStep::new("GET", "")]],
            Service::S3 => ["GET", "PUT", "DELETE"].map(|method| vec![HttpStep::new(method, "")]).into(),
            _ if self.is_download_host => vec![vec![HttpStep::new("GET", "")]],

            Service::GitFetch => vec![
                git("", "\0info\0refs", "\0git-upload-pack"),
                git(".git", ".git\0info\0refs", ".git\0git-upload-pack"),
            ],
            Service::GitPush => vec![
                git("", "\0info\0refs", "\0git-receive-pack"),
                git(".git", ".git\0info\0refs", ".git\0git-receive-pack"),
            ],
            Service::Graphql | Service::Mcp | Service::A2a => vec![post("", "\0")],
            Service::Model => MODEL_TAILS
                .iter()
                .filter(|(endpoint, ..)| endpoint.is_main)
                .map(|(_, tail, versioned)| post(tail.as_str(), versioned.as_str()))
                .collect(),
        }
    }

    /// Returns the other HTTP requests that the service's rules let through.
    pub fn beside(self) -> Vec<HttpStep> {
        let others = MODEL_TAILS.iter().filter(|(endpoint, ..)| !endpoint.is_main);
        let others: Vec<_> = others.map(|(_, tail, _)| ("POST", tail.as_str())).collect();
        let each: &[_] = match self.service {
            _ if self.is_stdio || self.is_download_host => &[],
            Service::GitFetch | Service::GitPush => {
                &[("POST", "\0info\0lfs\0objects\0batch"), ("POST", ".git\0info\0lfs\0objects\0batch")]
            }
            Service::Graphql => &[("GET", "")],
            Service::Mcp => &[("GET", ""), ("DELETE", "")],
            Service::A2a => &[
                ("GET", "\0.well-known\0agent-card.json"),
                ("POST", "\0message:send"),
                ("POST", "\0message:stream"),
                ("POST", "\0v1\0message:send"),
                ("GET", "\0tasks\0example"),
            ],
            Service::Model => &others,
            Service::Http | Service::Registry(_) | Service::S3 => &[],
        };
        let step = |&(method, tail): &(_, &'static str)| HttpStep {
            tail_at_root: if tail.is_empty() { "\0" } else { tail },
            is_beside: true,
            ..HttpStep::new(method, tail)
        };
        each.iter().map(step).collect()
    }

    pub fn spellings(self, grants: bool) -> &'static [VersionSpelling] {
        match self.service {
            Service::Model if grants => &[VersionSpelling::AsWritten, VersionSpelling::PlusFirstVersion],
            Service::Model => &RESTRICTING_SPELLINGS,
            _ => &[VersionSpelling::AsWritten],
        }
    }

    pub fn key(self, url: &Url) -> String {
        if self.service == Service::Model { network::key(&url.endpoint.host) } else { key(url) }
    }

    pub fn verbs(self) -> &'static [&'static str] {
        self.service.row().verbs
    }

    pub fn verb(self, named: &[&str], grants: bool) -> Formula {
        all((!self.verbs().is_empty())
            .then(|| verb_among(self.verbs(), |verb| names_method(named, verb, grants))))
    }

    /// Returns the part that holds the path which an `http` rule sees.
    pub fn sent_path(self) -> RequestPart {
        if (self.service.is_registry() || self.service == Service::S3) && !self.is_download_host {
            RequestPart::Download
        } else {
            RequestPart::Path
        }
    }

    /// Returns the formula for the paths at which a registry keeps the packages that `name` matches.
    pub fn downloads(self, registry: &Url, name: Option<&Name>) -> Formula {
        let package = name
            .and_then(|name| name.0.first()?.literal())
            .filter(|_| self.service.registry().is_some_and(|kind| kind.row().keeps_files_under_name));
        let folders = package
            .into_iter()
            .flat_map(|name| name.split('/'))
            .map(|name| Segment::Name(Glob(vec![name.into()])));
        let path: Vec<_> = registry.path.iter().cloned().chain(folders).chain([Segment::AnyDepth]).collect();
        let is_encoded = text(
            RequestPart::Download,
            Pattern::like("", &Glob(["", "/", ""].map(str::to_owned).into()), Normalization::default()),
        );
        all([text(RequestPart::Download, Pattern::new(&path, Normalization::default())), !is_encoded])
    }

    pub fn has_names(self) -> bool {
        self.service.row().names.is_some() || !["", "sampling"].contains(&self.kind)
    }

    pub fn name(self, part: &RequestPart, name: &Name, surely: bool) -> Formula {
        // Where a registry ignores case, its names are in lower case already.
        let is_folded =
            self.service.registry().is_some_and(|kind| kind.row().name_folding != NameFolding::Exact);
        let ignores_case = !surely && !is_folded;
        let is_wide = !surely && self.kind == "resource";
        let normalization =
            Normalization { ignores_case, covers_from: is_wide.then_some(0), ..Normalization::default() };
        let mut segments = name.0.clone();
        // A file's host is ignored.
        if let [scheme, _, host, ..] = segments.as_mut_slice()
            && is_wide
            && scheme.literal().is_some_and(|scheme| scheme.eq_ignore_ascii_case("file:"))
            && host.literal() == Some("")
        {
            *host = Segment::Name(Glob(vec![String::new(); 2]));
        }
        text(part.clone(), Pattern::new(&segments, normalization))
    }

    /// Returns, in lower case, how each name that the pattern matches starts. The one name of a literal ends in a NUL.
    pub fn start_of(self, name: &Name) -> String {
        match self.kind {
            "resource" => String::new(),
            _ if name.0.iter().all(|segment| segment.literal().is_some()) => name.literal_start() + "\0",
            _ => name.literal_start(),
        }
    }

    /// Returns the formula for well-formed requests. It leaves out those that are refused because servers
    /// disagree on them.
    pub fn domain(self) -> Formula {
        let path = &RequestPart::Path;
        let name = &RequestPart::Name;
        let unambiguous = |part: &RequestPart| {
            let has = |pattern| {
                matches_normalized(part, pattern, Normalization { splits: true, ..Normalization::default() })
            };
            let odd = ["/**//*/**", "/**/;*/*/**", "/**/./**", "/**/../**", "/**/.;*/**", "/**/..;*/**"];
            all([matches_exactly(part, "/**"), !any(odd.map(has))])
        };
        let at = match self.service {
            _ if self.is_stdio => all([]),
            _ if self.is_download_host || !self.service.row().has_base => {
                all([matches_exactly(path, "/*/**"), unambiguous(path)])
            }
            service => {
                let ends_name = matches_normalized(
                    path,
                    "/**/",
                    Normalization { splits: true, ..Normalization::default() },
                );
                let is_suffixed = service
                    .is_git()
                    .then(|| any([matches_exactly(path, ""), matches_exactly(path, "/**/*.git")]));
                let download =
                    (self.sent_path() == RequestPart::Download).then(|| unambiguous(&RequestPart::Download));
                all([unambiguous(path), !ends_name, !any(is_suffixed), all(download)])
            }
        };
        let named = match self.kind {
            _ if !self.has_names() => all([]),
            "resource" => all([
                matches_exactly(name, "/*/**"),
                !any(["/**/", "/**/./**", "/**/../**"].map(|odd| matches_exactly(name, odd))),
            ]),
            _ if self.service == Service::S3 => {
                all([matches_exactly(name, "/*/**"), !matches_exactly(name, "/**//**"), unambiguous(name)])
            }
            _ if self.service.is_git() => {
                all([matches_exactly(name, "/refs/*/**"), !matches_exactly(name, "/**//**")])
            }
            _ => all([matches_exactly(name, "/*"), !matches_exactly(name, "/")]),
        };
        let verb = (!self.verbs().is_empty()).then(|| verb_among(self.verbs(), |verb| verb != "ANY"));
        all([at, named, all(verb), any([flag(RequestPart::Secure, true), flag(RequestPart::Secure, false)])])
    }
}
