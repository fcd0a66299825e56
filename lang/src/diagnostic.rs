//! The errors and warnings about a policy, and the source text that they point into.
//!
//! The names of the codes are part of the public contract, and never change.

use std::ops::Range;

/// A range of byte offsets into the text of a [`Source`].
pub type Span = Range<usize>;

macro_rules! codes {
    ($($variant:ident = $name:literal,)*) => {
        /// The stable identifier of a kind of diagnostic.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code { $($variant,)* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => concat!("aee::", $name),)* }
            }
        }
    };
}

codes! {
    Encoding = "encoding",
    TooLarge = "too_large",
    TooDeep = "too_deep",
    BadCharacter = "bad_character",
    BadQuotes = "bad_quotes",
    BadEscape = "bad_escape",
    Syntax = "syntax",
    MissingVersion = "missing_version",
    UnknownVersion = "unknown_version",
    UnknownWord = "unknown_word",
    Unsupported = "unsupported",
    BadModifier = "bad_modifier",
    BadPath = "bad_path",
    BadHost = "bad_host",
    BadUrl = "bad_url",
    BadName = "bad_name",
    BadPort = "bad_port",
    BadVariable = "bad_variable",
    BadDuration = "bad_duration",
    BadQuantity = "bad_quantity",
    BadGpu = "bad_gpu",
    UnknownSyscall = "unknown_syscall",
    BadCondition = "bad_condition",
    BadRequest = "bad_request",
    UnknownSecret = "unknown_secret",
    UnknownLabel = "unknown_label",
    BadParameter = "bad_parameter",
    UnknownModule = "unknown_module",
    UnreadableModule = "unreadable_module",
    UseCycle = "use_cycle",
    Conflict = "conflict",
    FilterTooLarge = "filter_too_large",
    ExpectFailed = "expect_failed",
    NoEffect = "no_effect",
    Shadowed = "shadowed",
    OpenChannel = "open_channel",
    BroadGrant = "broad_grant",
    NeverApplies = "never_applies",
    PermitsMore = "permits_more",
    MayPermitMore = "may_permit_more",
    PrivateLeak = "private_leak",
}

impl Code {
    pub fn severity(self) -> miette::Severity {
        match self {
            Self::NoEffect
            | Self::Shadowed
            | Self::OpenChannel
            | Self::BroadGrant
            | Self::NeverApplies
            | Self::MayPermitMore => miette::Severity::Warning,
            _ => miette::Severity::Error,
        }
    }
}

/// One error or warning, with the text that caused it and advice on how to fix it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub code: Code,
    /// The index of its file in the policy's sources.
    pub source: usize,
    pub span: Span,
    pub message: String,
    pub help: String,
}

impl Diagnostic {
    /// Makes a diagnostic in the first source. Use [`Self::in_source`] to place it in another.
    pub fn new(code: Code, span: Span, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { code, source: 0, span, message: message.into(), help: help.into() }
    }

    #[must_use]
    pub fn in_source(self, source: usize) -> Self {
        Self { source, ..self }
    }

    pub fn is_error(&self) -> bool {
        self.code.severity() == miette::Severity::Error
    }
}

/// One file's text, with every line ending converted to `\n` and the byte-order mark removed.
#[derive(Clone, Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub fn new(name: &str, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { name: name.to_owned(), text, line_starts }
    }

    /// Returns the number of the line that holds `offset`, counted from 1.
    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    /// Returns the whole line that holds `offset`, without its newline.
    pub fn line_span(&self, offset: usize) -> Span {
        let line = self.line(offset);
        let start = self.line_starts.get(line - 1).copied().unwrap_or(0);
        start..self.line_starts.get(line).map_or(self.text.len(), |next| next - 1)
    }

    /// Returns the text of `span`, or an empty string if the span is not in this file.
    pub fn slice(&self, span: Span) -> &str {
        self.text.get(span).unwrap_or("")
    }
}

/// Returns the candidate that `word` most likely misspells, if one is close enough.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let close_in_length = |candidate: &&str| candidate.len().abs_diff(word.len()) <= 2;
    let lower = word.to_ascii_lowercase();
    let scored = candidates
        .into_iter()
        .filter(close_in_length)
        .map(|c| (strsim::osa_distance(&lower, &c.to_ascii_lowercase()), c));
    scored.filter(|(distance, _)| *distance <= word.len().div_ceil(3).min(3)).min().map(|(_, c)| c)
}
