//! Matches URL paths and names in each way that a server could read them.
//!
//! Servers differ on encoded slashes, case, final slashes and path parameters. An `allow` must match however
//! the request is read, and a `deny` need only match in one way, so no such difference widens a policy.

use crate::{Glob, Segment};

/// How well a pattern matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    /// It matches in some variant, which is enough for a `deny`.
    Possibly,
    /// It matches in every variant, which an `allow` needs.
    Surely,
}

/// A decoded path in two variants. The first keeps an encoded slash inside its name, and the second splits
/// there.
pub struct PathVariants<T>([PathVariant<T>; 2]);

struct PathVariant<T> {
    exact: Vec<T>,
    lower: Vec<T>,
    /// This is `lower` with no final slash and, in a request, with each name cut at `;`, `?` or `#`.
    trimmed: Vec<T>,
}

impl PathVariants<String> {
    pub fn of_request(path: &[String]) -> Self {
        let split = path.iter().flat_map(|name| name.split('/')).map(str::to_owned).collect();
        Self([path.to_vec(), split].map(|exact: Vec<String>| {
            let lower: Vec<_> = exact.iter().map(|name| name.to_ascii_lowercase()).collect();
            let mut trimmed: Vec<_> =
                lower.iter().map(|name| name.split([';', '?', '#']).take(1).collect::<String>()).collect();
            trimmed.pop_if(|last| last.is_empty());
            PathVariant { exact, lower, trimmed }
        }))
    }

    /// Returns the forms to look up in an index. If a pattern could match, one of these starts with one of
    /// its `stems`.
    pub fn loose(&self) -> impl Iterator<Item = &[String]> {
        self.0.iter().flat_map(|variant| [&variant.lower[..], &variant.trimmed])
    }
}

impl PathVariants<Segment> {
    pub fn of_pattern(path: &[Segment]) -> Self {
        Self([path.to_vec(), path.iter().flat_map(split_at_slashes).collect()].map(|exact: Vec<Segment>| {
            let lower: Vec<_> = exact.iter().map(lowercase_segment).collect();
            let mut trimmed = lower.clone();
            trimmed.pop_if(|last| last.name() == Some(""));
            PathVariant { exact, lower, trimmed }
        }))
    }

    /// Returns the names before the first wildcard, for each variant.
    pub fn stems(&self) -> impl Iterator<Item = Vec<String>> {
        self.0
            .iter()
            .map(|variant| variant.trimmed.iter().map_while(Segment::name).map(str::to_owned).collect())
    }

    pub fn test(&self, request: &PathVariants<String>) -> Match {
        let pairs = || self.0.iter().zip(&request.0);
        if pairs().all(|(pattern, asked)| matches(&pattern.exact, &asked.exact)) {
            Match::Surely
        } else if pairs().any(|(pattern, asked)| {
            matches(&pattern.lower, &asked.lower) || matches(&pattern.trimmed, &asked.trimmed)
        }) {
            Match::Possibly
        } else {
            Match::No
        }
    }
}

/// Matches a ref, field or package by its components. One that differs only in case matches possibly.
pub fn test_name(pattern: &[Segment], name: &[&str]) -> Match {
    let folded = || name.iter().map(|part| part.to_ascii_lowercase()).collect::<Vec<_>>();
    if matches(pattern, name) {
        Match::Surely
    } else if matches(&pattern.iter().map(lowercase_segment).collect::<Vec<_>>(), &folded()) {
        Match::Possibly
    } else {
        Match::No
    }
}

/// Matches an MCP resource's URI as `test_name` does. A pattern also possibly matches what is under it, and a
/// `file:` URI whatever its host.
pub fn test_resource(pattern: &[Segment], uri: &[&str]) -> Match {
    let below = |uri: &[&str]| test_name(&[pattern, &[Segment::AnyDepth]].concat(), uri).min(Match::Possibly);
    match uri {
        _ if matches(pattern, uri) => Match::Surely,
        [scheme, "", _, path @ ..] if scheme.eq_ignore_ascii_case("file:") => {
            below(uri).max(below(&[&[scheme, "", ""], path].concat()))
        }
        _ => below(uri),
    }
}

/// Returns whether `pattern` matches the whole of `names`. On a mismatch, the last `**` takes one more name.
pub fn matches(pattern: &[Segment], names: &[impl AsRef<str>]) -> bool {
    let mut at = 0;
    let mut taken = 0;
    let mut resume = None;
    while let Some(name) = names.get(taken).map(AsRef::as_ref) {
        (at, taken) = match (pattern.get(at), &mut resume) {
            (Some(Segment::AnyDepth), resume) => *resume.insert((at + 1, taken)),
            (Some(Segment::Name(literal)), _) if literal == name => (at + 1, taken + 1),
            (Some(Segment::Glob(glob)), _) if glob.matches(name.as_bytes()) => (at + 1, taken + 1),
            (_, Some((after, from))) => {
                *from += 1;
                (*after, *from)
            }
            (_, None) => return false,
        };
    }
    pattern.iter().skip(at).all(|segment| *segment == Segment::AnyDepth)
}

fn lowercase_segment(segment: &Segment) -> Segment {
    match segment {
        Segment::Name(name) => Segment::Name(name.to_ascii_lowercase()),
        Segment::Glob(Glob(pieces)) => {
            Segment::Glob(Glob(pieces.iter().map(|piece| piece.to_ascii_lowercase()).collect()))
        }
        Segment::AnyDepth => Segment::AnyDepth,
    }
}

fn split_at_slashes(segment: &Segment) -> Vec<Segment> {
    let pieces = match segment {
        Segment::AnyDepth => return vec![Segment::AnyDepth],
        Segment::Name(name) => return name.split('/').map(|part| Segment::Name(part.to_owned())).collect(),
        Segment::Glob(Glob(pieces)) => pieces,
    };
    let mut globs = vec![Vec::new()];
    for (position, part) in pieces.iter().flat_map(|piece| piece.split('/').enumerate()) {
        if position > 0 {
            globs.push(Vec::new());
        }
        if let Some(glob) = globs.last_mut() {
            glob.push(part.to_owned());
        }
    }
    globs.into_iter().map(|pieces| Segment::Glob(Glob(pieces))).collect()
}
