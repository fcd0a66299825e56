//! Lowers a checked policy to a [`Plan`], and a plan to the files that `aeepc build` writes.
//!
//! Everything here is a pure function of its arguments and keeps rules in source
//! order, so the same policy always gives the same bytes.

pub mod cedar;
mod commands;
mod files;
mod network;
mod quotas;
pub mod seccomp;
mod web;

use aee_lang::{FileAction, Kind, Policy, Rule};
use aee_plan::Directory;
use aee_plan::{
    Architecture, Effect, EnvRule, EnvValue, Glob, Origin, Plan, Secret, SigningKey, SigningRule, Watchlist,
};

/// The reason why a policy cannot be lowered, or two plans cannot be joined.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the system-call conditions need more than the kernel's {} instructions",
        aee_bpf::MAX_INSTRUCTIONS
    )]
    FilterTooLarge,
    #[error("the plan's system-call rule from {0} is damaged")]
    DamagedRule(String),
    #[error("{name} is set to different values at {first} and {second}")]
    Conflict { name: String, first: String, second: String },
}

/// Lowers a checked policy to a plan, with its seccomp filter compiled for `architecture`.
pub fn lower(policy: &Policy, architecture: Architecture) -> Result<Plan, Error> {
    let mut plan = Plan::empty(architecture);
    for rule in policy.every_rule() {
        lower_rule(&mut plan, policy, rule);
    }
    plan.seccomp.program = seccomp::compile(&plan.seccomp.rules, architecture)?;
    Ok(plan)
}

fn lower_rule(plan: &mut Plan, policy: &Policy, rule: &Rule) {
    let origin = Origin {
        rule: policy.location(&rule.origin),
        because: rule.because.clone(),
        optional: rule.optional,
        trusted: rule.trusted,
        quiet: rule.quiet,
        after: rule.after.clone(),
        label: rule.label.clone(),
    };
    let effect = rule.effect;
    let globs = |globs: &[aee_lang::Glob]| globs.iter().map(|glob| Glob(glob.0.clone())).collect();
    if rule.asks {
        lower_watched(&mut plan.network.ask, origin.clone(), rule);
    } else if rule.label.is_some() && !matches!(rule.kind, Kind::Files { .. }) {
        return lower_watched(&mut plan.network.label_sources, origin, rule);
    }
    match &rule.kind {
        Kind::Files { actions, paths } => {
            // A rule that grants a socket by its variable also passes that variable, so that it can be found.
            let names: Vec<_> = paths
                .variables()
                .filter(|_| effect == Effect::Allow)
                .map(|name| Glob(vec![name.to_owned()]))
                .collect();
            if !names.is_empty() {
                plan.env.rules.push(EnvRule { origin: origin.clone(), effect, names, except: Vec::new() });
            }
            plan.files.rules.push(files::rule((policy, rule), origin, effect, actions, paths));
        }
        Kind::HarmfulWrites(paths) => {
            plan.files.rules.push(files::rule((policy, rule), origin, effect, &[FileAction::Write], paths));
        }
        Kind::Directories { kept, paths, variable } => {
            let directory = |path| Directory {
                origin: origin.clone(),
                kept: *kept,
                path: files::pattern(path),
                variable: variable.clone(),
            };
            plan.files.directories.extend(paths.iter().map(directory));
        }
        Kind::Env(names) => plan.env.rules.push(EnvRule {
            origin,
            effect,
            names: globs(&names.list),
            except: globs(&names.except),
        }),
        Kind::SetEnv { name, value } => {
            plan.env.values.push(EnvValue { origin, name: name.clone(), value: value.clone() })
        }
        Kind::Syscalls { calls, when } => {
            plan.seccomp.rules.push(seccomp::rule(origin, effect, calls, when.as_ref()))
        }
        Kind::Connect { protocol, endpoints } => {
            plan.network.connect.push(network::connect(origin, effect, *protocol, endpoints, &rule.by))
        }
        Kind::Web(web) => plan.network.inspect.push(web::rule(origin, effect, web, &[], &rule.by)),
        Kind::Stdio(servers, web) => plan.network.stdio.push(web::rule(origin, effect, web, servers, &[])),
        Kind::Route(route) => plan.network.routes.push(web::route(origin, route)),
        Kind::Secret(secret) => plan.secrets.extend(web::secret(origin, secret)),
        Kind::Listen(ports) => plan.network.listen.push(network::listen(origin, effect, ports)),
        Kind::Gpu(devices) => plan.gpu.push(quotas::gpu(origin, effect, devices)),
        Kind::Signing(keys) => {
            let key = |key: &aee_lang::SigningKey| match key {
                aee_lang::SigningKey::File(path) => SigningKey::File(files::pattern(path)),
                aee_lang::SigningKey::Literal(text) => SigningKey::Literal(text.clone()),
            };
            plan.signing.push(SigningRule { origin, effect, keys: keys.iter().map(key).collect() });
        }
        Kind::Commands(targets) => plan.commands.push(commands::rule(origin, rule.asks, targets)),
        Kind::Limit(limit) => plan.limits.push(quotas::limit(origin, *limit)),
    }
}

/// Records the requests that an `ask` or a `label` is about, in the form of a deny.
fn lower_watched(list: &mut Watchlist, origin: Origin, Rule { kind, by, .. }: &Rule) {
    match kind {
        Kind::Connect { protocol, endpoints } => {
            list.connect.push(network::connect(origin, Effect::Deny, *protocol, endpoints, by))
        }
        Kind::Web(web) => list.inspect.push(web::rule(origin, Effect::Deny, &web.for_approval(), &[], by)),
        Kind::Stdio(servers, web) => list.stdio.push(web::rule(origin, Effect::Deny, web, servers, &[])),
        _ => {}
    }
}

/// Returns the plan of a policy that uses both. Fails if they disagree about a variable's value or a secret.
pub fn join(mut plan: Plan, other: Plan) -> Result<Plan, Error> {
    for second in &other.env.values {
        if let Some(first) =
            plan.env.values.iter().find(|first| first.name == second.name && first.value != second.value)
        {
            return Err(Error::Conflict {
                name: second.name.clone(),
                first: first.origin.rule.clone(),
                second: second.origin.rule.clone(),
            });
        }
    }
    let named = |plan: &Plan| {
        let each = plan.files.directories.iter();
        Vec::from_iter(
            each.filter_map(|one| Some((one.variable.clone()?, one.path.clone(), one.origin.rule.clone()))),
        )
    };
    let ours = named(&plan);
    for (name, path, second) in named(&other) {
        if let Some((.., first)) = ours.iter().find(|(known, place, _)| *known == name && *place != path) {
            return Err(Error::Conflict { name, first: first.clone(), second });
        }
    }
    for second in &other.secrets {
        let differs = |first: &&Secret| {
            let same_variable = first.variable.is_some() && first.variable == second.variable;
            if first.name == second.name { first.sources().ne(second.sources()) } else { same_variable }
        };
        if let Some(first) = plan.secrets.iter().find(differs) {
            return Err(Error::Conflict {
                name: format!("the secret `{}`", second.name),
                first: first.origin.rule.clone(),
                second: second.origin.rule.clone(),
            });
        }
    }
    plan.append(other);
    plan.seccomp.program = seccomp::compile(&plan.seccomp.rules, plan.architecture)?;
    Ok(plan)
}

/// The names of the files that `aeepc build` writes. The first is the plan, and the others are views of it.
pub const OUTPUTS: [&str; 8] = [
    "plan.json",
    "seccomp.bpf",
    "seccomp.txt",
    "landlock.json",
    "network.json",
    "gpu.json",
    "policy.cedar",
    "policy.cedarschema",
];

/// Returns the contents of each of [`OUTPUTS`], in the same order.
pub fn outputs(plan: &Plan) -> serde_json::Result<[Vec<u8>; OUTPUTS.len()]> {
    let json = |value: serde_json::Value| format!("{value:#}\n").into_bytes();
    Ok([
        (serde_json::to_string_pretty(plan)? + "\n").into_bytes(),
        seccomp::bytes(&plan.seccomp.program),
        seccomp::listing(plan).into_bytes(),
        json(files::view(&plan.files, plan.format)),
        json(network::view(plan)),
        json(quotas::view(plan)),
        cedar::policies(&plan.network).into_bytes(),
        cedar::schema(&plan.network).into_bytes(),
    ])
}
