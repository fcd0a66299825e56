//! The policy's text, as it is being written.

use aee_lang::Code;

const WIDTH: usize = 100;

pub struct Draft {
    pub text: String,
    pub rules: usize,
    pub undecided: usize,
}

impl Draft {
    pub fn new(head: String) -> Self {
        let mut draft = Self { text: head, rules: 0, undecided: 0 };
        draft.paragraph();
        draft
    }

    pub fn paragraph(&mut self) {
        self.text.extend((!self.text.ends_with("\n\n")).then_some('\n'));
    }

    /// What the language cannot say, such as a name with a line break in it, becomes a comment.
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

    /// One rule for all the targets, in lines of a readable length.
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

    /// Laid out as `aeepc fmt` would.
    pub fn finish(&self) -> String {
        aee_lang::format("", self.text.as_bytes()).1.unwrap_or_else(|_| self.text.clone())
    }

    pub fn comment(&mut self, text: &str) {
        let shown = text.chars().map(|c| {
            if aee_lang::is_hidden(c) || c == '\n' { c.escape_default().to_string() } else { c.into() }
        });
        self.text += &format!("# {}\n", shown.collect::<String>());
    }

    pub fn offer(&mut self, line: String, why: &str) {
        self.comment(&format!("{line}    # {why}"));
        self.undecided += 1;
    }
}

pub fn is_valid(line: &str) -> bool {
    let found = aee_lang::load_text(&format!("aee 1\n{line}")).diagnostics;
    !line.contains(char::REPLACEMENT_CHARACTER)
        && found.iter().all(|one| !one.is_error() || one.code == Code::UnknownSecret)
}
