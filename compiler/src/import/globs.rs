//! Translates other tools' wildcards to the policy language, which has only `*` and `**`.

use aee_lang::Glob;

/// The most patterns that the braces of one are spelled out to.
const MAX_ALTERNATIVES: usize = 64;

/// A pattern in the policy language that stands in for another tool's.
pub struct TranslatedGlob {
    /// The pattern, escaped so that it can be put in quotes.
    pub text: String,
    /// Whether it matches more than the original does, because `?`, `[]` or `{}` became a star.
    pub is_wider: bool,
}

/// Translates the pattern for one name. A run of stars becomes one star.
pub fn name(pattern: &str) -> TranslatedGlob {
    // The literal text between the stars.
    let mut pieces = vec![String::new()];
    let mut is_wider = false;
    let mut rest = pattern.chars();
    while let Some(c) = rest.next() {
        let close = [('[', ']'), ('{', '}')]
            .into_iter()
            .find(|(open, close)| *open == c && rest.as_str().contains(*close));
        if let Some((_, close)) = close {
            rest.find(|c| *c == close);
        }
        if close.is_some() || matches!(c, '*' | '?') {
            is_wider |= c != '*';
            let follows_star = pieces.len() > 1 && pieces.last().is_some_and(String::is_empty);
            if !follows_star {
                pieces.push(String::new());
            }
        } else if let Some(piece) = pieces.last_mut() {
            piece.push(if c == '\\' { rest.next().unwrap_or(c) } else { c });
        }
    }
    TranslatedGlob { text: Glob(pieces).to_string(), is_wider }
}

/// Translates the pattern for a path. A `**` that is not a whole name crosses slashes in some tools and not
/// in others, so a deny covers both readings.
pub fn path(pattern: &str, denies: bool) -> TranslatedGlob {
    // Alternatives that span names, as in `{a/b,c}`, turn the rest of the path into `**`.
    let spanning = pattern.split('/').position(|name| name.matches('{').count() > name.matches('}').count());
    let mut names = Vec::new();
    let mut is_wider = spanning.is_some();
    for part in pattern.split('/').take(spanning.unwrap_or(usize::MAX)) {
        match part.split_once("**") {
            Some(("", "")) => names.push("**".to_owned()),
            Some(("", end)) if denies && !end.contains("**") => {
                names.extend(["**".to_owned(), name(part).text]);
            }
            Some((start, _)) if denies => names.extend([name(&format!("{start}*")).text, "**".to_owned()]),
            _ => {
                is_wider |= name(part).is_wider;
                names.push(name(part).text);
            }
        }
    }
    if spanning.is_some() {
        names.push("**".to_owned());
    }
    TranslatedGlob { text: names.join("/"), is_wider }
}

/// Escapes a host so that it can be put in quotes, with brackets around an IPv6 address or block.
pub fn host(text: &str) -> String {
    let is_bare = text.matches(':').count() > 1 && !text.starts_with('[');
    let text =
        text.parse::<ipnet::IpNet>().map_or_else(|_| text.to_owned(), |block| block.trunc().to_string());
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
    if is_bare { format!("[{escaped}]") } else { escaped }
}

/// Whether a host is written with a port.
pub fn has_port(host: &str) -> bool {
    host.rsplit(']').next().is_some_and(|end| end.matches(':').count() == 1)
}

/// Escapes a host as [`host`] does, and gives it every port if it names none.
pub fn host_and_ports(text: &str) -> String {
    host(text) + if has_port(text) { "" } else { ":*" }
}

/// Returns a pattern of another tool's that matches only `text`.
pub fn literal(text: &str) -> String {
    let mut pattern = String::new();
    for c in text.chars() {
        if "\\*?[{".contains(c) {
            pattern.push('\\');
        }
        pattern.push(c);
    }
    pattern
}

/// Spells out each `{a,b}` in a deny, where a star in its place would deny far more. A pattern with an
/// escape, with nested braces or with too many alternatives is returned as it is.
pub fn alternatives(pattern: &str) -> Vec<String> {
    let mut spelled = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('{') {
        let Some((choices, after)) = after.split_once('}') else { break };
        let count = spelled.len() * choices.split(',').count();
        if pattern.contains('\\')
            || choices.contains('{')
            || !choices.contains(',')
            || count > MAX_ALTERNATIVES
        {
            return vec![pattern.to_owned()];
        }
        let each = |start: &String| {
            Vec::from_iter(choices.split(',').map(|choice| format!("{start}{before}{choice}")))
        };
        spelled = spelled.iter().flat_map(each).collect();
        rest = after;
    }
    spelled.into_iter().map(|start| start + rest).collect()
}
