//! Puts a denial into words: the request, its rule, and the line that would allow it.

use std::path::Path;

use aee_files::View;
use aee_plan::{Access, Comparison, Effect, Next, Origin, SyscallRule};

const LOW_32_BITS: u64 = u32::MAX as u64;

/// A denial that is ready to be shown and recorded.
pub struct Denial {
    pub request: String,
    pub rule: Option<Origin>,
    pub message: String,
    /// The statements that `aee-shim allow` could add to lift it, one on each line.
    pub would_allow: Option<String>,
}

/// Describes a denied file access. `why` adds what the path alone does not make plain, and `grant` is the
/// path that a rule would have to name.
pub fn file_denial(
    view: &View,
    (path, access): (&Path, Access),
    cause: Option<aee_files::Denial<'_>>,
    why: Option<&str>,
    grant: &Path,
) -> Denial {
    let action = Vec::from(access).concat();
    let spell = |path| view.places.spell(path);
    let request = format!("{action} {}", spell(path));
    let line = format!("allow {action} {}", spell(grant));
    let Some(aee_files::Denial { rule, name, .. }) = &cause else {
        return Denial {
            message: format!("denied {request}: no rule allows it; to allow it, add: {line}"),
            request,
            rule: None,
            would_allow: None,
        };
    };
    let other_name = if name == path { String::new() } else { format!(", which is {},", spell(name)) };
    let why = why.map(|why| format!("; {why}")).unwrap_or_default();
    let is_granted_above = path.ancestors().any(|above| view.kernel_access(above).contains(access));
    let origin = &rule.text.origin;
    let exception = view.exception(rule, &action, name);
    let also = if is_granted_above || exception.contains("add: ") {
        String::new()
    } else {
        format!(", and add: {line}")
    };
    Denial {
        message: format!("denied {request}{other_name} by {origin}{why}; {exception}{also}"),
        request,
        rule: Some(origin.clone()),
        would_allow: view.lifting_statements(rule, name).map(|statements| statements.join("\n")),
    }
}

/// Describes a denied system call. Also returns whether a `deny` rule is behind it.
pub fn syscall_denial(rules: &[SyscallRule], name: &str, arguments: [u64; 6]) -> (Denial, bool) {
    let named: Vec<_> = rules.iter().filter(|rule| rule.calls.iter().any(|call| call == name)).collect();
    let tested = |position: &u8| named.iter().flat_map(|rule| &rule.when).any(|test| test.arg == *position);
    let values = (0..).zip(arguments).filter(|(position, _)| tested(position));
    let values: Vec<_> = values
        .map(|(position, value)| format!("arg{position} == {:#x}", without_sign_extension(value)))
        .collect();
    let request = match values.is_empty() {
        true => format!("syscall {name}"),
        false => format!("syscall {name} when {{ {} }}", values.join(" && ")),
    };
    let of = |effect| named.iter().filter(move |rule| rule.effect == effect);
    let deny = of(Effect::Deny).find(|rule| {
        conditions_hold(rule, arguments) || conditions_hold(rule, arguments.map(|value| value & LOW_32_BITS))
    });
    let why = match (deny, of(Effect::Allow).next()) {
        (Some(rule), _) => format!(" by {}; to allow it, take {name} out of that rule", rule.origin),
        (_, Some(rule)) => format!(
            ": {} has a condition that it does not meet; to allow it, add: allow {request}",
            rule.origin
        ),
        _ => format!(": no rule allows it; to allow it, add: allow {request}"),
    };
    let message = format!("denied {request}{why}");
    (
        Denial { request, rule: deny.map(|rule| rule.origin.clone()), message, would_allow: None },
        deny.is_some(),
    )
}

/// Drops the upper half of a negative `int`, which a condition does not compare.
fn without_sign_extension(value: u64) -> u64 {
    if value >> 31 == u64::MAX >> 31 { value & LOW_32_BITS } else { value }
}

/// Evaluates a rule's `when` on a call's arguments.
fn conditions_hold(rule: &SyscallRule, arguments: [u64; 6]) -> bool {
    let mut next = rule.when.len().checked_sub(1).map_or(Next::Holds, Next::Test);
    // Each test leads only to earlier ones, so no path is longer than the list.
    for _ in &rule.when {
        let Next::Test(position) = next else { break };
        let Some(test) = rule.when.get(position) else { break };
        let value = arguments.get(usize::from(test.arg)).map_or(0, |value| value & test.mask);
        let passes = match test.operator {
            Comparison::Equal => value == test.value,
            Comparison::Greater => value > test.value,
            Comparison::GreaterOrEqual => value >= test.value,
        };
        next = if passes { test.then } else { test.otherwise };
    }
    next == Next::Holds
}
