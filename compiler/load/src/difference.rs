//! Presents the result of comparing two policies as text, JSON or diagnostics.
//!
//! Text and diagnostics show only the first few findings that come from the same rules. JSON has them all.

use aee_compare::{MAX_FOUND, Widening, WideningKind};
use aee_lang::{Code, Diagnostic, Places, Policy, Rule};
use serde_json::{Value, json};

use crate::rules::first_line;

/// People are shown at most this many of the findings that come from one pair of rules.
const MAX_ALIKE: usize = 8;

/// A policy, and the name that messages give it.
#[derive(Clone, Copy)]
pub struct NamedPolicy<'a> {
    pub name: &'a str,
    pub policy: &'a Policy,
}

/// What the `wider` policy permits and the `narrower` one does not.
pub struct Difference<'a> {
    pub narrower: NamedPolicy<'a>,
    pub wider: NamedPolicy<'a>,
    pub widenings: Vec<Widening<'a>>,
}

/// Reports what `inner` permits and `outer` does not, as diagnostics on `inner`'s lines.
pub fn widening_diagnostics(outer: &Policy, inner: &Policy, places: &Places) -> Vec<Diagnostic> {
    Difference::between(outer, inner, places).diagnostics()
}

impl<'a> Difference<'a> {
    /// Finds what `inner` permits and `outer` does not. Each is named after its root file.
    pub fn between(outer: &'a Policy, inner: &'a Policy, places: &'a Places) -> Self {
        let [narrower, wider] = [outer, inner]
            .map(|policy| NamedPolicy { name: policy.sources.first().map_or("", |root| &root.name), policy });
        Self { narrower, wider, widenings: aee_compare::widenings(outer, inner, places) }
    }

    /// Whether the difference fails a check. Under `strict`, warnings count too.
    pub fn fails(&self, strict: bool) -> bool {
        self.widenings.iter().any(|widening| strict || !widening.is_warning())
    }

    /// Returns the finding's `kind` for JSON, and the words that follow its subject in a sentence.
    fn describe(&self, widening: &Widening<'_>) -> (&'static str, String) {
        let other = self.narrower.name;
        match widening.kind {
            WideningKind::Allowed if widening.confirmed => {
                ("request", format!("is allowed, and {other} denies it"))
            }
            WideningKind::Allowed => {
                ("request", format!("may be allowed where {other} denies it, by a part that this leaves out"))
            }
            WideningKind::Excused(kind) => {
                let word = match kind {
                    aee_lang::Unless::New => "new",
                    aee_lang::Unless::Harmless => "harmless",
                    aee_lang::Unless::Committed => "committed",
                };
                ("unless", format!("passes if it is `{word}`, and under {other} it does not"))
            }
            WideningKind::Harmful => {
                ("harmful", format!("may make git run a command, and {other} refuses that"))
            }
            WideningKind::Unasked => ("approval", format!("needs no approval, and under {other} it does")),
            WideningKind::SecretSent => {
                ("secret", format!("carries a secret that {other} does not send there"))
            }
            WideningKind::AnyCredential => (
                "credential",
                format!("may carry anyone's credential, and under {other} only its own secret"),
            ),
            WideningKind::Trusted => ("trusted", format!("is `trusted`, and in {other} it is not")),
            WideningKind::Optional => {
                ("optional", format!("is restricted only by an `optional` rule, and {other} insists"))
            }
            WideningKind::Diverted => ("route", format!("no longer goes where {other} routes it")),
            WideningKind::Newer => ("older", format!("takes newer versions than {other} does")),
            WideningKind::Needed => {
                ("transitive", format!("takes packages that it needs, which {other} may not allow"))
            }
            WideningKind::Routed => {
                ("route", format!("is where a route sends prompts, and {other} does not send them there"))
            }
            WideningKind::Uncounted => {
                ("limit", format!("has no `model` rule, so it escapes the `limit tokens` of {other}"))
            }
            WideningKind::Beside => ("beside", format!("passes, and under {other} it does not")),
            WideningKind::Executable => {
                ("executable", format!("can hold programs, and under {other} it cannot"))
            }
            WideningKind::Downloads => {
                ("downloads", format!("is a place for downloads that {other} does not open"))
            }
            WideningKind::Resolved => {
                ("address", format!("is allowed if the name resolves there, and {other} denies that address"))
            }
            WideningKind::Limit if widening.wider.is_none() => {
                ("limit", format!("is missing, and {other} has it"))
            }
            WideningKind::Limit => ("limit", format!("is looser than the limit of {other}")),
            WideningKind::SecretRead => ("secret_source", format!("reads a secret that {other} does not")),
            WideningKind::Exposed => {
                ("exposed", format!("shows the host's own value, which {other} keeps outside"))
            }
            WideningKind::Kept => ("cache", format!("outlasts the run, and under {other} nothing does")),
            WideningKind::Others => ("others", format!("there are more: the search stops at {MAX_FOUND}")),
            WideningKind::TooComplex => (
                "too_complex",
                "these patterns and labels take too much work to compare, so they count as permitting more"
                    .into(),
            ),
        }
    }

    fn sentence(&self, widening: &Widening<'_>) -> String {
        let after = if widening.steps.is_empty() {
            String::new()
        } else {
            format!(", {}", spell_steps(&widening.steps))
        };
        format!("{} {}{after}", widening.subject, self.describe(widening).1).trim_start().to_owned()
    }

    /// Quotes the rules behind a finding, the wider policy's first.
    fn causes(&self, widening: &Widening<'_>) -> Vec<String> {
        let line = |(rule, NamedPolicy { policy, .. }): (Option<&Rule>, NamedPolicy<'_>)| {
            let rule = rule?;
            let written = policy.authored_origin(&rule.origin);
            let through = if *written == rule.origin {
                String::new()
            } else {
                format!(", used at {}", policy.location(written))
            };
            Some(format!("{}{through}: {}", policy.location(&rule.origin), first_line(policy, rule)))
        };
        [(widening.wider, self.wider), (widening.narrower, self.narrower)]
            .into_iter()
            .filter_map(line)
            .collect()
    }

    /// Returns the findings that people are shown. Each comes with the number of findings from the same rules
    /// that are left out after it.
    fn shown(&self) -> impl Iterator<Item = (&Widening<'a>, usize)> {
        let origins = |widening: &Widening<'a>| {
            let narrower = widening.narrower.map(|rule| self.narrower.policy.authored_origin(&rule.origin));
            (
                widening.kind,
                widening.wider.map(|rule| self.wider.policy.authored_origin(&rule.origin)),
                narrower,
            )
        };
        self.widenings.chunk_by(move |widening, next| origins(widening) == origins(next)).flat_map(|alike| {
            let rest = |position| if position + 1 == MAX_ALIKE { alike.len() - MAX_ALIKE } else { 0 };
            alike
                .iter()
                .take(MAX_ALIKE)
                .enumerate()
                .map(move |(position, widening)| (widening, rest(position)))
        })
    }

    /// Returns the lines of `aeepc diff`. Each finding starts with `mark`, or with `?` if it is a warning.
    pub fn lines(&self, mark: char) -> Vec<String> {
        let mut lines = Vec::new();
        for (widening, unshown) in self.shown() {
            let mark = if widening.is_warning() { '?' } else { mark };
            lines.push(format!(
                "{mark} {}",
                if widening.subject.is_empty() { "..." } else { &widening.subject }
            ));
            let is_plain = widening.kind == WideningKind::Allowed && widening.confirmed;
            if !is_plain {
                lines.push(format!("    {}", self.describe(widening).1));
            }
            if !widening.steps.is_empty() {
                lines.push(format!("    {}", spell_steps(&widening.steps)));
            }
            lines.extend(self.causes(widening).iter().map(|cause| format!("    {cause}")));
            if unshown > 0 {
                lines.push(format!("  {}", unshown_note(unshown)));
            }
        }
        lines
    }

    /// Returns the findings as diagnostics on the wider policy's lines.
    pub fn diagnostics(&self) -> Vec<Diagnostic> {
        let diagnostic = |(widening, unshown): (&Widening<'_>, usize)| {
            let code = if widening.is_warning() { Code::MayPermitMore } else { Code::PermitsMore };
            let at = widening.wider.map(|rule| self.wider.policy.authored_origin(&rule.origin));
            let remedy = match (widening.kind, widening.narrower) {
                (WideningKind::TooComplex, None) if widening.wider.is_none() => {
                    "use fewer labels, or fewer wildcards"
                }
                (WideningKind::TooComplex, _) => {
                    "use fewer wildcards in this rule, and in those that overlap it"
                }
                (_, Some(_)) if !widening.steps.is_empty() => {
                    "add that restriction and its `label` here too, or narrow the rule"
                }
                (_, Some(_)) => "add that restriction here too, or narrow the rule",
                _ => "remove or narrow the rule",
            };
            let is_built_in = widening.wider.is_some_and(|rule| Some(&rule.origin) != at);
            let causes =
                self.causes(widening).into_iter().skip(usize::from(widening.wider.is_some() && !is_built_in));
            let help: Vec<_> = causes
                .chain([remedy.to_owned()])
                .chain((unshown > 0).then(|| unshown_note(unshown)))
                .collect();
            Diagnostic::new(
                code,
                at.map_or(0..0, |at| at.span.clone()),
                self.sentence(widening),
                help.join("\n"),
            )
            .in_source(at.map_or(0, |at| at.source))
        };
        self.shown().map(diagnostic).collect()
    }

    /// Returns every finding as JSON. `is_reversed` says that the wider policy is the old one.
    pub fn json(&self, is_reversed: bool) -> Value {
        let entry = |widening: &Widening<'_>| {
            let side = |rule: Option<&Rule>, NamedPolicy { policy, .. }, verdict: Option<&str>| {
                let origin = rule.map(|rule| &rule.origin);
                json!({ "verdict": verdict, "rule": origin.map(|at| policy.location(at)), "text": origin.map(|at| policy.text(at)) })
            };
            let narrower =
                side(widening.narrower, self.narrower, widening.verdicts.map(|[narrower, _]| narrower));
            let wider = side(widening.wider, self.wider, widening.verdicts.map(|[_, wider]| wider));
            let (old, new) = if is_reversed { (wider, narrower) } else { (narrower, wider) };
            json!({
                "kind": self.describe(widening).0,
                "request": widening.verdicts.map(|_| &widening.subject),
                "confirmed": widening.confirmed,
                "steps": widening.steps,
                "message": self.sentence(widening),
                "old": old,
                "new": new,
            })
        };
        self.widenings.iter().map(entry).collect()
    }
}

fn spell_steps(steps: &[String]) -> String {
    format!("after {}", steps.join(", and then "))
}

fn unshown_note(count: usize) -> String {
    format!("and {count} more by the same lines; `aeepc diff --format json` lists them")
}
