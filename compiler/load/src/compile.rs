//! Compiles policy sources to a plan: `aee_lang` checks them, and `aee_backends` lowers the result.

use aee_lang::{Checked, Code, Diagnostic, File, Files, Kind, Policy};
use aee_plan::{Architecture, Plan};

/// The result of compiling. It has a policy even after errors, so that diagnostics can quote the sources.
pub struct Compiled {
    pub policy: Policy,
    pub diagnostics: Vec<Diagnostic>,
    /// The plan is present only if no diagnostic is an error.
    pub plan: Option<Plan>,
}

/// Compiles `roots` as one policy. `files` reads the modules that they use.
pub fn compile(roots: Vec<File>, files: &mut dyn Files, architecture: Architecture) -> Compiled {
    let checked = aee_lang::load(roots, files);
    let broken = checked.has_errors();
    let Checked { policy, mut diagnostics } = checked;

    if broken {
        return Compiled { policy, diagnostics, plan: None };
    }
    let plan = match aee_backends::lower(&policy, architecture) {
        Ok(plan) => Some(plan),
        Err(error) => {
            diagnostics.push(filter_too_large(&policy, &error));
            None
        }
    };

    Compiled { policy, diagnostics, plan }
}

/// Compiles the text of a policy that uses only built-in modules.
pub fn compile_text(text: &str, architecture: Architecture) -> Compiled {
    let root = File { id: String::new(), name: "policy.aee".to_owned(), bytes: text.into() };
    compile(vec![root], &mut crate::disk::Disk::default(), architecture)
}

/// Reports a seccomp filter that is too large, at the rule that is likely to add most to it.
fn filter_too_large(policy: &Policy, error: &aee_backends::Error) -> Diagnostic {
    let cost = |rule: &&aee_lang::Rule| match &rule.kind {
        Kind::Syscalls { calls, when: Some(_) } => calls.len() * rule.origin.span.len(),
        _ => 0,
    };
    let (source, span) = policy
        .rules
        .iter()
        .max_by_key(cost)
        .map_or((0, 0..0), |rule| (rule.origin.source, rule.origin.span.clone()));
    let help = "this rule costs most: name fewer calls, or replace lists of values with ranges and masks";
    Diagnostic::new(Code::FilterTooLarge, span, error.to_string(), help).in_source(source)
}
