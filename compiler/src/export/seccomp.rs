//! Exports a policy's system-call rules as a seccomp profile.
//!
//! An entry of the profile can only allow, with one test of each argument. So a condition is split on single
//! bits, until each piece of the arguments' range is wholly allowed or wholly denied.

use aee_lang::syscalls::{self, Syscall};
use aee_lang::{Comparison, Condition, Effect, Kind, Policy, Rule};
use aee_plan::Architecture;
use serde_json::{Value, json};

use super::LossRecorder;
use crate::losses::LossKind;

/// A call that needs more entries than this is denied.
const MAX_PIECES: usize = 1024;
/// The most pieces that are looked at for one call, denied and split ones included.
const MAX_STEPS: usize = MAX_PIECES * 64;
// These are Linux's numbers, whichever system `aeepc` runs on.
const EPERM: u32 = 1;
const ENOSYS: u32 = 38;
/// The groups that `std.base` allows, and those that the shim needs to build a sandbox.
const SHIM_GROUPS: &str =
    "@process @memory @files @io @signals @time @network @ipc @identity @sandbox @debug @namespaces @mount";

/// A set of argument values. For each argument it has a mask of the bits that are fixed, and their values.
type ArgumentPiece = [(u64, u64); 6];
/// Whether a condition holds for a whole piece. If that varies, `Err` has an argument's index and a bit of it
/// on which to split the piece.
type TruthOrSplit = Result<bool, (usize, u64)>;

/// Returns the profile that allows what the policy does.
pub fn profile(architecture: Architecture, recorder: &mut LossRecorder<'_>) -> Value {
    let mut always = Vec::new();
    let mut entries = Vec::new();
    for call in Syscall::all() {
        let rules: Vec<_> = rules(recorder.policy, call).collect();
        match allowed_pieces(&rules, call) {
            Some(pieces) if pieces == [ArgumentPiece::default()] => always.push(call.name),
            Some(pieces) => entries.extend(pieces.iter().map(|piece| entry(call, piece))),
            None => {
                let why = format!("too intricate for a profile, so {} is denied", call.name);
                for (rule, _) in rules.iter().filter(|(_, when)| when.is_some()) {
                    recorder.rule(rule, LossKind::NotCarried, &why);
                }
            }
        }
    }
    // libc falls back from `clone3` to `clone` only on `ENOSYS`.
    if !always.contains(&"clone3") {
        entries.retain(|entry| entry.pointer("/names/0") != Some(&json!("clone3")));
        entries.push(json!({ "names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS }));
    }
    document(architecture, &always, entries.into_iter())
}

/// Returns the profile for a container that runs the shim. The shim's own filter narrows it for the command.
pub fn shim_profile(policy: &Policy, architecture: Architecture) -> Value {
    let needed: Vec<_> = SHIM_GROUPS.split(' ').filter_map(syscalls::group).flatten().collect();
    let is_wanted = |call: &Syscall| {
        needed.contains(call) || rules(policy, *call).any(|(rule, _)| rule.effect == Effect::Allow)
    };
    document(
        architecture,
        &Syscall::all().filter(is_wanted).map(|call| call.name).collect::<Vec<_>>(),
        std::iter::empty(),
    )
}

fn document(architecture: Architecture, always: &[&str], others: impl Iterator<Item = Value>) -> Value {
    let first = (!always.is_empty()).then(|| json!({ "names": always, "action": "SCMP_ACT_ALLOW" }));
    json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": EPERM,
        "architectures": [format!("SCMP_ARCH_{}", architecture.name().to_uppercase())],
        "syscalls": first.into_iter().chain(others).collect::<Vec<_>>(),
    })
}

fn entry(call: Syscall, piece: &ArgumentPiece) -> Value {
    let tests = piece.iter().enumerate().filter(|(_, (mask, _))| *mask != 0);
    let args = tests.map(|(index, (mask, value))| json!({ "index": index, "value": mask, "valueTwo": value, "op": "SCMP_CMP_MASKED_EQ" }));
    json!({ "names": [call.name], "action": "SCMP_ACT_ALLOW", "args": args.collect::<Vec<_>>() })
}

/// Returns the rules that name `call`, each with its condition.
fn rules(policy: &Policy, call: Syscall) -> impl Iterator<Item = (&Rule, Option<&Condition>)> {
    policy.rules.iter().filter_map(move |rule| match &rule.kind {
        Kind::Syscalls { calls, when } if calls.contains(&call) => Some((rule, when.as_ref())),
        _ => None,
    })
}

/// Returns the pieces of the arguments' range in which `call` is allowed, or `None` if there are too many.
fn allowed_pieces(rules: &[(&Rule, Option<&Condition>)], call: Syscall) -> Option<Vec<ArgumentPiece>> {
    let mut waiting = vec![ArgumentPiece::default()];
    let mut allowed = Vec::new();
    for _ in 0..MAX_STEPS {
        let Some(piece) = waiting.pop() else { return Some(allowed).filter(|all| all.len() <= MAX_PIECES) };
        let any = |effect| {
            let each = rules.iter().filter(|(rule, _)| rule.effect == effect);
            combine(each.map(|(_, when)| when.map_or(Ok(true), |when| evaluate(when, call, &piece))), true)
        };
        match combine([any(Effect::Allow), any(Effect::Deny).map(|denied| !denied)].into_iter(), false) {
            Ok(true) => allowed.push(piece),
            Ok(false) => {}
            Err((index, bit)) => {
                for set in [bit, 0] {
                    let mut half = piece;
                    if let Some((mask, value)) = half.get_mut(index) {
                        *mask |= bit;
                        *value |= set;
                    }
                    waiting.push(half);
                }
            }
        }
    }
    None
}

/// Combines truths with "or" if `decisive` is true, and with "and" if it is false.
fn combine(each: impl Iterator<Item = TruthOrSplit>, decisive: bool) -> TruthOrSplit {
    let each: Vec<_> = each.collect();
    if each.contains(&Ok(decisive)) {
        Ok(decisive)
    } else {
        each.into_iter().find(Result::is_err).unwrap_or(Ok(!decisive))
    }
}

fn evaluate(condition: &Condition, call: Syscall, piece: &ArgumentPiece) -> TruthOrSplit {
    let (arg, mask, operator, value) = match *condition {
        Condition::Any(ref each) => return combine(each.iter().map(|one| evaluate(one, call, piece)), true),
        Condition::All(ref each) => return combine(each.iter().map(|one| evaluate(one, call, piece)), false),
        Condition::Not(ref inner) => return evaluate(inner, call, piece).map(|holds| !holds),
        Condition::Test { arg, mask, operator, value } => (arg, mask, operator, value),
    };
    let width = if call.is_wide(arg) { u64::MAX } else { u32::MAX.into() };
    let (fixed, bits) = piece.get(usize::from(arg)).copied().unwrap_or_default();
    let mask = mask & width;
    let value = value & width;
    // Within the piece, the masked argument ranges from `least` to `least | free`.
    let least = bits & mask;
    let free = mask & !fixed;
    let differs = (least ^ value) & !free != 0;
    match operator {
        Comparison::Equal | Comparison::NotEqual if differs || free == 0 => {
            Ok(differs == (operator == Comparison::NotEqual))
        }
        Comparison::Equal | Comparison::NotEqual => Err((arg.into(), 1 << free.ilog2())),
        _ if operator.holds(&least, &value) == operator.holds(&(least | free), &value) => {
            Ok(operator.holds(&least, &value))
        }
        _ => Err((arg.into(), 1 << free.ilog2())),
    }
}
