//! Builds the spaces of variables, system calls, listening ports and GPUs, whose requests have only one step.

use aee_lang::syscalls::Syscall;
use aee_lang::{Condition, Glob, Gpu, Kind, Ports, Request, Rule, Targets};

use super::{Clause, ClauseRole, PolicyPair, RequestSpace, network, not_excepted, roles};
use crate::logic::{
    Assignment, Atom, Budget, BudgetExhausted, Formula, Normalization, Pattern, RequestPart, all, any, atom,
    text,
};

pub fn spaces<'a>(
    pair: &PolicyPair<'a>,
    budget: &mut Budget,
) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
    let mut sides = |clauses: fn((&'a Rule, &'a Kind, ClauseRole)) -> Vec<Clause<'a>>| {
        pair.sides(budget, |policy| roles(policy).flat_map(clauses))
    };
    let env = |assignment: &Assignment, _: &Clause<'_>| {
        vec![Request::Env(assignment.text(&RequestPart::Name).to_owned()).to_string()]
    };
    let listen = |assignment: &Assignment, _: &Clause<'_>| {
        vec![Request::Listen(network::endpoint(assignment).ports).to_string()]
    };
    Ok(vec![
        RequestSpace::new(sides(variables)?, !named(&Glob(vec![String::new()])), Box::new(env)),
        RequestSpace::new(sides(syscalls)?, all([]), Box::new(spell_syscall)),
        RequestSpace::new(sides(listening)?, network::ports(&Ports::ALL), Box::new(listen)),
        RequestSpace::new(sides(gpus)?, indexes(0, u8::MAX), Box::new(spell_gpu)),
    ])
}

/// Returns a clause for each of the rule's targets, less its exceptions.
fn target_clauses<'a, T>(
    (rule, role): (&'a Rule, ClauseRole),
    targets: &Targets<T>,
    matches: impl Fn(&T) -> Formula,
    key: impl Fn(&T) -> String,
) -> Vec<Clause<'a>> {
    let outside_exceptions = not_excepted(targets, &matches);
    let clause = |(at, target)| {
        Clause::new(rule, role, at, key(target), all([matches(target), outside_exceptions.clone()]))
    };
    targets.list.iter().enumerate().map(clause).collect()
}

fn named(glob: &Glob) -> Formula {
    text(RequestPart::Name, Pattern::like("", glob, Normalization::default()))
}

fn variables<'a>((rule, kind, role): (&'a Rule, &Kind, ClauseRole)) -> Vec<Clause<'a>> {
    let key = |glob: &Glob| glob.literal().map(|name| format!("{name}/")).unwrap_or_default();
    match kind {
        Kind::Env(names) => target_clauses((rule, role), names, named, key),
        Kind::Files { paths, .. } if role == ClauseRole::Grant => {
            let list = paths.variables().map(|name| Glob(vec![name.to_owned()])).collect();
            target_clauses((rule, role), &Targets { list, except: Vec::new() }, named, key)
        }
        _ => Vec::new(),
    }
}

fn listening<'a>((rule, kind, role): (&'a Rule, &Kind, ClauseRole)) -> Vec<Clause<'a>> {
    let Kind::Listen(ports) = kind else { return Vec::new() };
    target_clauses((rule, role), ports, network::ports, |_| String::new())
}

fn indexes(first: u8, last: u8) -> Formula {
    atom(RequestPart::GpuIndex, Atom::Between(first.into(), last.into()))
}

/// Returns the clauses of a rule on GPUs. The host is not known, so any index may have any UUID.
fn gpus<'a>((rule, kind, role): (&'a Rule, &Kind, ClauseRole)) -> Vec<Clause<'a>> {
    let Kind::Gpu(gpus) = kind else { return Vec::new() };
    let gpu_matches = |gpu: &Gpu| match gpu {
        Gpu::Index(index) => indexes(*index, *index),
        Gpu::Uuid(uuid) => named(&Glob(vec![uuid.clone()])),
        Gpu::All => all([]),
    };
    target_clauses((rule, role), gpus, gpu_matches, |_| String::new())
}

fn spell_gpu(assignment: &Assignment, _: &Clause<'_>) -> Vec<String> {
    let uuid = Some(assignment.text(&RequestPart::Name)).filter(|name| name.starts_with("GPU-"));
    let names = uuid.map(|uuid| Gpu::Uuid(uuid.to_owned())).into_iter();
    names
        .chain([Gpu::Index(assignment.number(&RequestPart::GpuIndex) as u8)])
        .map(|gpu| Request::Gpu(gpu).to_string())
        .collect()
}

fn syscalls<'a>((rule, kind, role): (&'a Rule, &Kind, ClauseRole)) -> Vec<Clause<'a>> {
    let Kind::Syscalls { calls, when } = kind else { return Vec::new() };
    let clause = |call: &Syscall| {
        let formula = all(when.iter().map(|condition| condition_formula(condition, *call)));
        Clause::new(rule, role, call.index, format!("{}/", call.name), formula)
    };
    calls.iter().map(clause).collect()
}

fn condition_formula(condition: &Condition, call: Syscall) -> Formula {
    match *condition {
        Condition::Any(ref each) => any(each.iter().map(|one| condition_formula(one, call))),
        Condition::All(ref each) => all(each.iter().map(|one| condition_formula(one, call))),
        Condition::Not(ref inner) => !condition_formula(inner, call),
        Condition::Test { arg, mask, operator, value } => {
            let width = if call.is_wide(arg) { u64::MAX } else { u32::MAX.into() };
            atom(
                RequestPart::Argument(arg),
                Atom::Bits { mask: mask & width, operator, value: value & width },
            )
        }
    }
}

fn spell_syscall(assignment: &Assignment, clause: &Clause<'_>) -> Vec<String> {
    let argument = |arg| {
        assignment
            .0
            .contains_key(&RequestPart::Argument(arg))
            .then(|| assignment.number(&RequestPart::Argument(arg)) as u64)
    };
    let call = Syscall::named(clause.key.trim_end_matches('/'));
    call.map(|call| Request::Syscall(call, [0, 1, 2, 3, 4, 5].map(argument)).to_string())
        .into_iter()
        .collect()
}
