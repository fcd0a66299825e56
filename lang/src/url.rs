//! URL patterns, and the matching of components that they share with patterns for refs and resources.
//!
//! Servers differ on an encoded slash, on case, and on which characters end a name. Each way to interpret a
//! path is called a *reading*. A URL matches a pattern *surely* if it does in every reading, and *possibly*
//! if it does in at least one. What lets a request pass must match surely, and what stops it need only match
//! possibly.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::diagnostic::{Code, Diagnostic, Span};
use crate::endpoint::{Endpoint, HTTP_PORT, HTTPS_PORT, Host, Ports};
use crate::path::Segment;
use crate::text::Glob;

const MAX_URL_BYTES: usize = 4096;
/// The characters that are percent-encoded when a component is displayed.
const ENCODED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'*').add(b'/').add(b'?').add(b'\\');

/// A URL or URL pattern, without a query.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Url {
    /// The scheme is `https` or `wss`.
    pub secure: bool,
    pub endpoint: Endpoint,
    /// The percent-decoded components of the path. A final slash leaves an empty last component.
    pub path: Vec<Segment>,
}

impl Url {
    /// Reads a string literal that has no query.
    pub(crate) fn parse(raw: &str, span: &Span) -> Result<Self, Diagnostic> {
        let bad = |message: &str, help: String| Diagnostic::new(Code::BadUrl, span.clone(), message, help);
        if raw.len() > MAX_URL_BYTES {
            let message = format!("this URL is longer than {MAX_URL_BYTES} bytes");
            return Err(Diagnostic::new(Code::TooLarge, span.clone(), message, "end it with /**"));
        }
        let (scheme, rest) = raw.split_once("://").unwrap_or(("", raw));
        let secure = match scheme.to_ascii_lowercase().trim_start_matches("sparse+") {
            "https" | "wss" => true,
            "http" | "ws" => false,
            _ => {
                // An SSH remote, as git prints it, is the likeliest thing to be pasted here.
                let remote = rest.strip_prefix("git@").map(|remote| remote.replacen(':', "/", 1));
                let help = format!("write \"https://{}\"", remote.as_deref().unwrap_or(rest));
                return Err(bad("a URL starts with https:// or http://", help));
            }
        };
        if let Some((before, _)) = raw.split_once(['?', '#']) {
            let help =
                format!("write \"{before}\"; to test the query, add: when {{ query.NAME == \"VALUE\" }}");
            return Err(bad("a URL is matched without its query or fragment", help));
        }
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        if authority.contains('@') {
            return Err(bad(
                "a URL holds no user or password",
                "declare a `secret`, and name it in `with`".into(),
            ));
        }
        let mut endpoint = Endpoint::parse(authority, false, span)?;
        if !authority.rsplit(']').next().is_some_and(|end| end.contains(':')) {
            endpoint.ports = usual_port(secure);
        }
        Ok(Self {
            secure,
            endpoint,
            path: parse_segments(path, Code::BadUrl, span)?.into_iter().map(percent_decode).collect(),
        })
    }

    /// Returns the pattern for every path on an endpoint.
    pub(crate) fn whole_host(secure: bool, endpoint: Endpoint) -> Self {
        Self { secure, endpoint, path: vec![Segment::AnyDepth] }
    }

    /// Whether servers could disagree on which path this is. The gateway refuses such a request.
    pub fn is_ambiguous(&self) -> bool {
        let names: Vec<_> =
            split_decoded(&self.path).iter().map(|segment| segment_text(segment, "*")).collect();
        names.iter().any(|name| is_ambiguous_name(name))
            || names.iter().rev().skip(1).any(|name| name.is_empty() || name.starts_with(';'))
    }

    /// Whether this names one host, one port and one path.
    pub fn is_literal(&self) -> bool {
        !self.has_wild_host()
            && self.endpoint.ports.first == self.endpoint.ports.last
            && self.path.iter().all(|segment| segment.literal().is_some())
    }

    pub fn has_wild_host(&self) -> bool {
        matches!(self.endpoint.host, Host::Any | Host::Subdomains(_))
    }

    /// Returns this URL without a final slash.
    #[must_use]
    pub(crate) fn trimmed(mut self) -> Self {
        self.path.pop_if(|last| last.literal() == Some(""));
        self
    }

    /// Returns this URL without a final slash or `.git`, which is how git rules name a repository.
    #[must_use]
    pub fn repository(&self) -> Self {
        let mut url = self.clone().trimmed();
        url.path.pop_if(|last| last.literal() == Some(".git"));
        if let Some(Segment::Name(Glob(pieces))) = url.path.last_mut()
            && let Some(last) = pieces.last_mut()
        {
            last.truncate(last.strip_suffix(".git").map_or(last.len(), str::len));
        }
        url
    }

    /// Appends `tail`, which is a literal path that may end in `**`.
    #[must_use]
    pub(crate) fn join(&self, tail: &str) -> Self {
        let mut url = self.clone().trimmed();
        let segment = |name: &str| {
            if name == "**" { Segment::AnyDepth } else { Segment::Name(Glob(vec![name.into()])) }
        };
        url.path.extend(tail.split('/').map(segment));
        url
    }

    /// Returns the pattern for this URL and everything beneath it, or `None` if its path has a wildcard.
    pub(crate) fn subtree(&self) -> Option<Self> {
        self.path.iter().all(|segment| segment.literal().is_some()).then(|| self.join("**"))
    }

    /// Returns `URL/*/**`, which matches what is beneath this URL but not the URL itself.
    pub(crate) fn descendants(&self) -> Self {
        let mut url = self.join("**");
        url.path.insert(url.path.len() - 1, Segment::Name(Glob(vec![String::new(); 2])));
        url
    }

    /// Whether every URL that `other` names surely matches this pattern.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.secure == other.secure
            && self.endpoint.covers(&other.endpoint)
            && path_covers(&self.path, &other.path)
            && path_covers(&split_decoded(&self.path), &split_decoded(&other.path))
    }

    /// Whether some URL that `other` names surely matches this pattern.
    pub(crate) fn intersects(&self, other: &Self) -> bool {
        self.secure == other.secure
            && self.endpoint.intersects(&other.endpoint)
            && paths_intersect(&self.path, &other.path)
            && paths_intersect(&split_decoded(&self.path), &split_decoded(&other.path))
    }

    /// Like [`Self::covers`] if `wholly` is set, and otherwise like [`Self::intersects`], except that a match
    /// in one reading is enough.
    pub(crate) fn possibly_matches(&self, other: &Self, wholly: bool) -> bool {
        let (paths, hosts): (fn(&_, &_) -> _, fn(&_, &_) -> _) =
            if wholly { (path_covers, Endpoint::covers) } else { (paths_intersect, Endpoint::intersects) };
        let trim = |mut path: Vec<Segment>| {
            path.pop_if(|last| last.literal() == Some(""));
            path
        };
        let cut_at_delimiter =
            |segment: &Segment| match segment.literal().and_then(|name| name.split_once([';', '?', '#'])) {
                Some((name, _)) => Segment::Name(Glob(vec![name.to_owned()])),
                None => segment.clone(),
            };
        let matches_in_reading = |(ours, theirs): (Vec<_>, Vec<_>)| {
            let (ours, theirs) = (lowercase(&ours), lowercase(&theirs));
            paths(&ours[..], &theirs[..])
                || paths(&trim(ours), &trim(theirs.iter().map(cut_at_delimiter).collect()))
        };
        let everywhere = self.endpoint.host == Host::Any;
        let other_end = Endpoint {
            host: if everywhere { Host::Any } else { other.endpoint.host.clone() },
            ..other.endpoint
        };
        hosts(&self.endpoint, &other_end)
            && [
                (self.path.clone(), other.path.clone()),
                (split_decoded(&self.path), split_decoded(&other.path)),
            ]
            .into_iter()
            .any(matches_in_reading)
    }

    /// Returns false only if no request matches both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.possibly_matches(other, false) || other.possibly_matches(self, false)
    }

    /// Returns the scheme and host, with the port unless it is the scheme's default.
    pub fn origin(&self) -> String {
        let scheme = if self.secure { "https" } else { "http" };
        let Endpoint { host, ports } = &self.endpoint;
        if *ports == usual_port(self.secure) {
            format!("{scheme}://{host}")
        } else {
            format!("{scheme}://{host}:{ports}")
        }
    }

    /// Returns the literal components before the first wildcard, normalised so that every reading of a
    /// matching URL starts with them. Indexes use this as a key.
    pub fn stem(&self) -> Vec<String> {
        let plain = |segment: &Segment| {
            let name = segment.literal()?.split([';', '?', '#']).next()?.trim_end_matches(".git");
            (!name.is_empty()).then(|| name.to_owned())
        };
        lowercase(&split_decoded(&self.path)).iter().map_while(plain).collect()
    }
}

impl fmt::Display for Url {
    /// Writes the URL as a policy's string literal, in quotes.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}", self.origin())?;
        for segment in &self.path {
            let Segment::Name(Glob(pieces)) = segment else {
                f.write_str("/**")?;
                continue;
            };
            let encoded: Vec<_> =
                pieces.iter().map(|piece| utf8_percent_encode(piece, ENCODED).to_string()).collect();
            write!(f, "/{}", encoded.join("*").replace("${", "\\${"))?;
        }
        f.write_str("\"")
    }
}

fn usual_port(secure: bool) -> Ports {
    Ports::one(if secure { HTTPS_PORT } else { HTTP_PORT })
}

/// Splits a pattern at its slashes.
pub(crate) fn parse_segments(raw: &str, code: Code, span: &Span) -> Result<Vec<Segment>, Diagnostic> {
    let segment = |part: &str| match Glob::parse(part) {
        _ if part == "**" => Ok(Segment::AnyDepth),
        glob if glob.0.iter().skip(1).rev().skip(1).any(String::is_empty) => {
            let help = format!(
                "write `{0}` for one name, or `{0}/**` for what is under it too",
                part.replace("**", "*")
            );
            Err(Diagnostic::new(code, span.clone(), "`**` must be a whole component", help))
        }
        glob => Ok(Segment::Name(glob)),
    };
    raw.split('/').map(segment).collect()
}

pub(crate) fn percent_decode(segment: Segment) -> Segment {
    let Segment::Name(Glob(pieces)) = segment else { return segment };
    Segment::Name(Glob(
        pieces.iter().map(|piece| percent_decode_str(piece).decode_utf8_lossy().into()).collect(),
    ))
}

/// Whether a server could read this decoded component as something other than a plain name, such as `..`, a
/// separator or a second layer of encoding.
pub(crate) fn is_ambiguous_name(name: &str) -> bool {
    matches!(name.split(';').next().unwrap_or(name).trim(), "." | "..")
        || name.contains(|c: char| {
            c.is_control() || "\\\u{fffd}\u{2024}\u{2025}\u{ff0e}\u{ff0f}\u{ff3c}".contains(c)
        })
        || percent_decode_str(name).ne(name.bytes())
}

/// Returns the component's text, with `star` in place of each wildcard.
pub(crate) fn segment_text(segment: &Segment, star: &str) -> String {
    if let Segment::Name(glob) = segment { glob.0.join(star) } else { star.to_owned() }
}

/// Splits each component at its decoded slashes. This is the reading of a server that decodes before it
/// splits.
pub(crate) fn split_decoded(path: &[Segment]) -> Vec<Segment> {
    let parts = |segment: &Segment| match segment {
        Segment::AnyDepth => vec![Segment::AnyDepth],
        Segment::Name(Glob(pieces)) => {
            let glob = |part: &str| Segment::Name(Glob(part.split('\0').map(str::to_owned).collect()));
            // NUL marks the stars below, so a NUL that was encoded in the URL must not pass for one. Its
            // replacement is a control character too, so the name stays ambiguous.
            let pieces: Vec<_> = pieces.iter().map(|piece| piece.replace('\0', "\u{1}")).collect();
            pieces.join("\0").split('/').map(glob).collect()
        }
    };
    path.iter().flat_map(parts).collect()
}

pub(crate) fn lowercase(path: &[Segment]) -> Vec<Segment> {
    let fold = |segment: &Segment| match segment {
        Segment::Name(Glob(pieces)) => {
            Segment::Name(Glob(pieces.iter().map(|piece| piece.to_ascii_lowercase()).collect()))
        }
        Segment::AnyDepth => Segment::AnyDepth,
    };
    path.iter().map(fold).collect()
}

/// Returns true only if `wide` matches every path that `narrow` does.
pub(crate) fn path_covers(wide: &[Segment], narrow: &[Segment]) -> bool {
    let step = |depths: Vec<usize>, segment: &Segment| match segment {
        Segment::AnyDepth => depths.first().map_or_else(Vec::new, |&least| (least..=narrow.len()).collect()),
        Segment::Name(glob) => {
            let fits = |at: &usize| matches!(narrow.get(*at), Some(name @ Segment::Name(_)) if glob.matches(&segment_text(name, "\0")));
            depths.into_iter().filter(fits).map(|at| at + 1).collect()
        }
    };
    wide.iter().fold(vec![0], step).contains(&narrow.len())
}

/// Whether some path matches both.
pub(crate) fn paths_intersect(one: &[Segment], other: &[Segment]) -> bool {
    let mut waiting = vec![(0, 0)];
    let mut seen = std::collections::HashSet::new();
    while let Some((a, b)) = waiting.pop() {
        let next: &[_] = match (one.get(a), other.get(b)) {
            (None, None) => return true,
            (Some(Segment::AnyDepth), None) => &[(a + 1, b)],
            (None, Some(Segment::AnyDepth)) => &[(a, b + 1)],
            (Some(Segment::AnyDepth), _) | (_, Some(Segment::AnyDepth)) => &[(a + 1, b), (a, b + 1)],
            (Some(Segment::Name(x)), Some(Segment::Name(y))) if x.may_overlap(y) => &[(a + 1, b + 1)],
            _ => &[],
        };
        waiting.extend(next.iter().filter(|state| seen.insert(**state)));
    }
    false
}
