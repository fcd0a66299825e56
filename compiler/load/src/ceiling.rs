//! Holds a launch to the ceiling policy that `--within` names.
//!
//! A symbolic link can make a rule reach more than its text says, so the two policies are compared after this
//! host's links have been resolved in both.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use aee_compare::WideningKind;
use aee_lang::{Effect, Kind, PathPattern, Places, Policy, Rule, Segment};
use aee_plan::{Architecture, FileRule, Plan, PlanRule};

use crate::difference::Difference;
use crate::launch::{Launch, LoadError, load_with};
use crate::render;
use crate::rules::{absolute_pattern, as_file_deny};

/// The files that a plan's grants reach through links, each with its rule's position among the file rules.
type LinkedFiles = Vec<(usize, PathBuf)>;

/// Why the links in a plan's grants could not be followed on this host.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnresolvedLinks(pub String);

/// Answers questions about this host's files. The shim supplies it, since only the shim can resolve them.
pub struct HostFilesystem<'a> {
    pub places: Places,
    /// Returns the files that a plan's grants reach through links.
    pub reached: &'a dyn Fn(&Plan) -> Result<LinkedFiles, UnresolvedLinks>,
    /// Returns where a path leads, even if the file there is missing.
    pub resolve: &'a dyn Fn(&Path) -> PathBuf,
}

/// Refuses the launch if its policy permits more than `ceiling` does.
///
/// The ceiling's files join the launch's controls. Its denies on files and addresses are added to the plan,
/// since links and host names can lead anywhere later. So are its labels, since a file can carry one from an
/// earlier run.
pub fn hold_within(
    mut launch: Launch,
    ceiling: &Path,
    host: &HostFilesystem<'_>,
) -> Result<Launch, LoadError> {
    let outer = load_with(&[ceiling.to_owned()], [])?;
    let refused =
        |reason: String| LoadError::Ceiling { path: ceiling.to_owned(), reason, rendered: String::new() };
    let resolved = |Launch { plan, policy, .. }: &Launch| -> Result<Policy, LoadError> {
        let Some(policy) = policy.clone() else {
            return Err(refused("--within compares sources, so it takes no built plan".to_owned()));
        };
        let reached = (host.reached)(plan).map_err(|error| refused(error.to_string()))?;
        Ok(with_link_targets(policy, &reached, host))
    };
    let outer_policy = resolved(&outer)?;
    let inner_policy = resolved(&launch)?;
    let mut difference = Difference::between(&outer_policy, &inner_policy, &host.places);
    // A name that could resolve to a denied address is no reason to refuse: the plan gains that deny.
    let can_be_added = |widening: &mut aee_compare::Widening<'_>| {
        widening.kind == WideningKind::Resolved
            && widening.narrower.is_some_and(|rule| rule.effect == Effect::Deny && rule.after.is_empty())
    };
    let denies: Vec<_> = difference
        .widenings
        .extract_if(.., can_be_added)
        .filter_map(|widening| widening.narrower.cloned())
        .collect();
    if difference.fails(true) {
        let rendered = render::human(&difference.diagnostics(), &inner_policy.sources, false);
        return Err(LoadError::Ceiling {
            path: ceiling.to_owned(),
            reason: "it permits more".to_owned(),
            rendered,
        });
    }
    let mut added = outer.policy.unwrap_or_default();
    for rule in added.label_sources.iter().chain(&added.conditional) {
        let restriction = restricting_half(&added, rule, launch.plan.architecture)?;
        let known = HashSet::<_>::from_iter(launch.plan.rules().iter().map(PlanRule::meaning));
        if !restriction.rules().iter().all(|rule| known.contains(&rule.meaning())) {
            launch.plan = aee_backends::join(launch.plan, restriction)?;
        }
    }
    // The shim hides the sources of the launch's own secrets. A `deny` on top would also take away such a
    // file's redacted copy, or its stand-in.
    for rule in &mut added.rules {
        if let Kind::Secret(secret) = &mut rule.kind {
            secret
                .sources
                .retain(|source| !inner_policy.secrets().any(|(_, own)| own.sources.contains(source)));
        }
    }
    let on_files = added.rules.iter().filter_map(as_file_deny).collect::<Vec<_>>();
    let added = added.with_rules([on_files, denies].concat());
    let mut added = aee_backends::lower(&added, launch.plan.architecture)?;
    let existing = &launch.plan.files.rules;
    let is_alike = |a: &FileRule, b: &FileRule| {
        (a.effect, a.access, &a.paths, &a.except) == (b.effect, b.access, &b.paths, &b.except)
            && (&a.unless, a.if_harmful, a.origin.meaning()) == (&b.unless, b.if_harmful, b.origin.meaning())
    };
    added.files.rules.retain(|rule| !existing.iter().any(|known| is_alike(known, rule)));
    if !(added.files.rules.is_empty() && added.network.connect.is_empty()) {
        launch.plan = aee_backends::join(launch.plan, added)?;
    }
    launch.controls.extend(outer.controls);
    Ok(launch)
}

/// Returns a plan of just `rule`, without the grant that an `ask` also is.
fn restricting_half(
    policy: &Policy,
    rule: &Rule,
    architecture: Architecture,
) -> Result<Plan, aee_backends::Error> {
    let mut plan = aee_backends::lower(&policy.with_rules(vec![rule.clone()]), architecture)?;
    if rule.asks {
        let network = &mut plan.network;
        (network.connect, network.inspect, network.stdio) = Default::default();
    }
    Ok(plan)
}

/// Adds to each file rule the paths that its own paths lead to through links.
fn with_link_targets(mut policy: Policy, reached: &[(usize, PathBuf)], host: &HostFilesystem<'_>) -> Policy {
    let follow = |patterns: &mut Vec<PathPattern>| {
        let targets: Vec<_> = patterns.iter().flat_map(|pattern| link_targets(pattern, host)).collect();
        patterns.extend(targets);
    };
    let mut positions = 0..;
    for rule in policy.rules.iter_mut().chain(&mut policy.conditional).chain(&mut policy.label_sources) {
        match &mut rule.kind {
            Kind::Directories { paths, .. } => follow(paths),
            Kind::Files { paths, .. } | Kind::HarmfulWrites(paths) => {
                let position = positions.next();
                let existing = reached.iter().filter(|(rule, _)| Some(*rule) == position);
                paths.list.extend(existing.map(|(_, path)| absolute_pattern(path, &[])));
                if rule.effect == Effect::Deny {
                    follow(&mut paths.list);
                }
                follow(&mut paths.except);
            }
            _ => {}
        }
    }
    policy
}

/// Returns `pattern` with the links in its literal prefix resolved, wherever that changes it.
fn link_targets(pattern: &PathPattern, host: &HostFilesystem<'_>) -> Vec<PathPattern> {
    let stem: Vec<_> = pattern.segments.iter().map_while(Segment::literal).collect();
    let resolve_from = |start: Vec<String>| {
        let path: PathBuf =
            ["/"].into_iter().chain(start.iter().map(String::as_str)).chain(stem.iter().copied()).collect();
        let real = Some((host.resolve)(&path)).filter(|real| *real != path)?;
        Some(absolute_pattern(&real, pattern.segments.get(stem.len()..)?))
    };
    host.places.paths_of(&pattern.anchor).into_iter().filter_map(resolve_from).collect()
}
