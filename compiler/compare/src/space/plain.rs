//! Variables, system calls, listening ports and GPUs.

use aee_lang::syscalls::Syscall;
use aee_lang::{Condition, Glob, Gpu, Kind, Ports, Request, Rule, Targets};

use super::{Clause, Pair, Role, Space, network, roles, unless};
use crate::logic::{Atom, Budget, Exhausted, Formula, Model, Part, Pattern, Reading, all, any, atom, text};

pub fn spaces<'a>(pair: &Pair<'a>, budget: &mut Budget) -> Result<Vec<Space<'a>>, Exhausted> {
    let mut sides = |clauses: fn((&'a Rule, &'a Kind, Role)) -> Vec<Clause<'a>>| {
        pair.sides(budget, |policy| roles(policy).flat_map(clauses))
    };
    let env =
        |model: &Model, _: &Clause<'_>| vec![Request::Env(model.text(&Part::Name).to_owned()).to_string()];
    let listen =
        |model: &Model, _: &Clause<'_>| vec![Request::Listen(network::endpoint(model).ports).to_string()];
    Ok(vec![
        Space::new(sides(variables)?, !named(&Glob(vec![String::new()])), Box::new(env)),
        Space::new(sides(syscalls)?, all([]), Box::new(spell_syscall)),
        Space::new(sides(listening)?, network::ports(&Ports::ALL), Box::new(listen)),
        Space::new(sides(gpus)?, indexes(0, u8::MAX), Box::new(spell_gpu)),
    ])
}

fn each<'a, T>(
    (rule, role): (&'a Rule, Role),
    targets: &Targets<T>,
    matches: impl Fn(&T) -> Formula,
    key: impl Fn(&T) -> String,
) -> Vec<Clause<'a>> {
    let unless = unless(targets, &matches);
    let clause =
        |(at, target)| Clause::new(rule, role, at, key(target), all([matches(target), unless.clone()]));
    targets.list.iter().enumerate().map(clause).collect()
}

fn named(glob: &Glob) -> Formula {
    text(Part::Name, Pattern::like("", glob, Reading::default()))
}

fn variables<'a>((rule, kind, role): (&'a Rule, &Kind, Role)) -> Vec<Clause<'a>> {
    let key = |glob: &Glob| glob.literal().map(|name| format!("{name}/")).unwrap_or_default();
    match kind {
        Kind::Env(names) => each((rule, role), names, named, key),
        Kind::Files { paths, .. } if role == Role::Grant => {
            let list = paths.variables().map(|name| Glob(vec![name.to_owned()])).collect();
            each((rule, role), &Targets { list, except: Vec::new() }, named, key)
        }
        _ => Vec::new(),
    }
}

fn listening<'a>((rule, kind, role): (&'a Rule, &Kind, Role)) -> Vec<Clause<'a>> {
    let Kind::Listen(ports) = kind else { return Vec::new() };
    each((rule, role), ports, network::ports, |_| String::new())
}

fn indexes(first: u8, last: u8) -> Formula {
    atom(Part::Index, Atom::Between(first.into(), last.into()))
}

/// Any index may have any UUID.
fn gpus<'a>((rule, kind, role): (&'a Rule, &Kind, Role)) -> Vec<Clause<'a>> {
    let Kind::Gpu(gpus) = kind else { return Vec::new() };
    let is = |gpu: &Gpu| match gpu {
        Gpu::Index(index) => indexes(*index, *index),
        Gpu::Uuid(uuid) => named(&Glob(vec![uuid.clone()])),
        Gpu::All => all([]),
    };
    each((rule, role), gpus, is, |_| String::new())
}

fn spell_gpu(model: &Model, _: &Clause<'_>) -> Vec<String> {
    let uuid = Some(model.text(&Part::Name)).filter(|name| name.starts_with("GPU-"));
    let names = uuid.map(|uuid| Gpu::Uuid(uuid.to_owned())).into_iter();
    names
        .chain([Gpu::Index(model.number(&Part::Index) as u8)])
        .map(|gpu| Request::Gpu(gpu).to_string())
        .collect()
}

fn syscalls<'a>((rule, kind, role): (&'a Rule, &Kind, Role)) -> Vec<Clause<'a>> {
    let Kind::Syscalls { calls, when } = kind else { return Vec::new() };
    let clause = |call: &Syscall| {
        let formula = all(when.iter().map(|condition| holds(condition, *call)));
        Clause::new(rule, role, call.index, format!("{}/", call.name), formula)
    };
    calls.iter().map(clause).collect()
}

fn holds(condition: &Condition, call: Syscall) -> Formula {
    match *condition {
        Condition::Any(ref each) => any(each.iter().map(|one| holds(one, call))),
        Condition::All(ref each) => all(each.iter().map(|one| holds(one, call))),
        Condition::Not(ref inner) => !holds(inner, call),
        Condition::Test { arg, mask, operator, value } => {
            let width = if call.is_wide(arg) { u64::MAX } else { u32::MAX.into() };
            atom(Part::Argument(arg), Atom::Bits { mask: mask & width, operator, value: value & width })
        }
    }
}

fn spell_syscall(model: &Model, clause: &Clause<'_>) -> Vec<String> {
    let argument =
        |arg| model.0.contains_key(&Part::Argument(arg)).then(|| model.number(&Part::Argument(arg)) as u64);
    let call = Syscall::named(clause.key.trim_end_matches('/'));
    call.map(|call| Request::Syscall(call, [0, 1, 2, 3, 4, 5].map(argument)).to_string())
        .into_iter()
        .collect()
}
