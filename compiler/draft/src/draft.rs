//! Builds a policy's text, line by line.
//!
//! Names come from untrusted places, so each statement is checked before it is added. One that is not valid
//! becomes a comment, and comments are escaped so that they cannot start a new line.

use aee_lang::Code;

/// A list of targets is wrapped at about this column.
const WIDTH: usize = 100;

/// A policy that is being written.
pub struct Draft {
    pub text: String,
    /// The number of statements added.
    pub rules: usize,
    /// The number of statements left as comments for the user to decide.
    pub undecided: usize,
}

impl Draft {
    /// Starts a draft with `head`, which is taken as it is.
    pub fn new(head: String) -> Self {
        let mut draft = Self { text: head, rules: 0, undecided: 0 };
        draft.paragraph();
        draft
    }

    /// Adds a blank line, unless the text ends with one.
    pub fn paragraph(&mut self) {
        if !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Adds a statement. It becomes a comment if a token was taken out of its URL, or if the language cannot
    /// express it, as with a name that has a line break in it.
    pub fn rule(&mut self, line: String) {
        if line.contains(crate::secrets::TOKEN_MARK) {
            return self
                .offer(line.replace("\n ", ""), "the URL holds a token, which the sandbox would then have");
        }
        if !is_valid(&line) {
            return self.offer(line, "this cannot be written as a rule");
        }
        self.text += &(line + "\n");
        self.rules += 1;
    }

    /// Adds one rule for all the targets, wrapped to a readable length. Each invalid target becomes a
    /// comment.
    pub fn list(&mut self, start: &str, targets: impl IntoIterator<Item = String>) {
        let mut line = String::new();
        for target in targets {
            if !is_valid(&format!("{start} {target}")) {
                self.rule(format!("{start} {target}"));
                continue;
            }
            let is_full = line.lines().last().is_some_and(|last| last.len() + target.len() > WIDTH);
            line += &if line.is_empty() {
                format!("{start} ")
            } else {
                if is_full { ",\n  " } else { ", " }.to_owned()
            };
            line += &target;
        }
        if !line.is_empty() {
            self.rule(line);
        }
    }

    /// Returns the text, laid out as `aeepc fmt` would.
    pub fn finish(&self) -> String {
        aee_lang::format("", self.text.as_bytes()).1.unwrap_or_else(|_| self.text.clone())
    }

    /// Adds a one-line comment, with line breaks and invisible characters escaped.
    pub fn comment(&mut self, text: &str) {
        let shown = text.chars().map(|c| {
            if aee_lang::is_hidden(c) || c == '\n' { c.escape_default().to_string() } else { c.into() }
        });
        self.text += &format!("# {}\n", shown.collect::<String>());
    }

    /// Adds a statement as a comment, with a note, for the user to decide.
    pub fn offer(&mut self, line: String, why: &str) {
        self.comment(&format!("{line}    # {why}"));
        self.undecided += 1;
    }
}

/// Whether `line` is a valid statement by itself. It may name a secret that is declared elsewhere.
pub fn is_valid(line: &str) -> bool {
    let found = aee_lang::load_text(&format!("aee 1\n{line}")).diagnostics;
    !line.contains(char::REPLACEMENT_CHARACTER)
        && found.iter().all(|one| !one.is_error() || one.code == Code::UnknownSecret)
}
