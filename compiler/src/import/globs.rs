//! Other tools' wildcards, in a language that has only `*` and `**`.

use aee_lang::Glob;

/// What stands in for a pattern.
pub struct TranslatedGlob {
    /// Ready for quotes.
    pub text: String,
    /// It matches more than the pattern does: `?`, `[]` or `{}` became a star.
    pub is_wider: bool,
}

/// For one name. A run of stars is one.
pub fn name(pattern: &str) -> TranslatedGlob {
    let (mut pieces, mut is_wider, mut rest) = (vec![String::new()], false, pattern.chars());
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
            pieces.extend((!follows_star).then(String::new));
        } else if let Some(piece) = pieces.last_mut() {
            piece.push(if c == '\\' { rest.next().unwrap_or(c) } else { c });
        }
    }
    TranslatedGlob { text: Glob(pieces).to_string(), is_wider }
}

/// For a path. A `**` that is not a whole name crosses slashes in some tools and not in others, so a deny gets both.
pub fn path(pattern: &str, denies: bool) -> TranslatedGlob {
    // Alternatives that span names, as in `{a/b,c}`.
    let spanning = pattern.split('/').position(|name| name.matches('{').count() > name.matches('}').count());
    let (mut names, mut is_wider) = (Vec::new(), spanning.is_some());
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
    names.extend(spanning.map(|_| "**".to_owned()));
    TranslatedGlob { text: names.join("/"), is_wider }
}

/// `HOST`, with brackets around an IPv6 address or block.
pub fn host(text: &str) -> String {
    let is_bare = text.matches(':').count() > 1 && !text.starts_with('[');
    let text =
        text.parse::<ipnet::IpNet>().map_or_else(|_| text.to_owned(), |block| block.trunc().to_string());
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
    if is_bare { format!("[{escaped}]") } else { escaped }
}
