//! Holds a launch to `--within`: the policies are compared again as this host's links make them.

use std::path::{Component, Path, PathBuf};

use aee_compare::Way;
use aee_lang::{Anchor, Effect, Glob, Kind, PathPattern, Places, Policy, Segment};
use aee_plan::{Architecture, Plan};

use crate::difference::Difference;
use crate::launch::{Launch, LoadError, load_with};
use crate::render;

/// The files that a plan's grants reach through links, each with its rule's position among the file rules.
type Reached = Vec<(usize, PathBuf)>;

/// What only the shim knows.
pub struct Host<'a> {
    pub places: Places,
    pub reached: &'a dyn Fn(&Plan) -> Result<Reached, String>,
    /// Where a path leads, even to a file that is missing.
    pub resolve: &'a dyn Fn(&Path) -> PathBuf,
}

/// The ceiling's files become controls, and the plan gains its denies on addresses that an allowed name could resolve to.
pub fn hold_within(mut launch: Launch, ceiling: &Path, host: &Host<'_>) -> Result<Launch, LoadError> {
    let outer = load_with(&[ceiling.to_owned()], [])?;
    let refused =
        |reason: String| LoadError::Ceiling { path: ceiling.to_owned(), reason, rendered: String::new() };
    let resolved = |Launch { plan, policy, .. }: &Launch, is_inner| {
        let policy =
            policy.clone().ok_or("--within compares sources, so it takes no built plan".to_owned())?;
        Ok(with_links(policy, &(host.reached)(plan)?, host, is_inner))
    };
    let (above, inner) =
        (resolved(&outer, false).map_err(refused)?, resolved(&launch, true).map_err(refused)?);
    let mut difference = Difference::beyond(&above, &inner, &host.places);
    let can_be_added = |one: &mut aee_compare::Widening<'_>| {
        one.way == Way::Resolved && one.narrower.is_some_and(|rule| rule.effect == Effect::Deny)
    };
    let denies: Vec<_> =
        difference.found.extract_if(.., can_be_added).filter_map(|one| one.narrower.cloned()).collect();
    if difference.fails(true) {
        let rendered = render::human(&difference.diagnostics(), &inner.sources, false);
        return Err(LoadError::Ceiling {
            path: ceiling.to_owned(),
            reason: "it permits more".to_owned(),
            rendered,
        });
    }
    if !denies.is_empty() {
        let mut added = above.clone();
        added.rules = denies;
        launch.plan = aee_backends::join(launch.plan, aee_backends::lower(&added, Architecture::NATIVE)?)?;
    }
    launch.controls.extend(outer.controls);
    Ok(launch)
}

/// Each file rule also names where its paths lead. What a deny spares is followed only where that counts against the launch.
fn with_links(mut policy: Policy, reached: &[(usize, PathBuf)], host: &Host<'_>, is_inner: bool) -> Policy {
    let rules = policy.rules.iter_mut().filter_map(|rule| match &mut rule.kind {
        Kind::Files { paths, .. } => Some((rule.effect, paths)),
        _ => None,
    });
    for (position, (effect, paths)) in rules.enumerate() {
        let follow = |patterns: &mut Vec<PathPattern>| {
            let targets: Vec<_> = patterns.iter().flat_map(|pattern| followed(pattern, host)).collect();
            patterns.extend(targets);
        };
        if effect == Effect::Allow {
            paths.list.extend(
                reached.iter().filter(|(rule, _)| *rule == position).map(|(_, path)| rooted(path, &[])),
            );
        } else {
            follow(&mut paths.list);
        }
        if effect == Effect::Allow || is_inner {
            follow(&mut paths.except);
        }
    }
    policy
}

fn followed(pattern: &PathPattern, host: &Host<'_>) -> Vec<PathPattern> {
    let stem: Vec<_> = pattern.segments.iter().map_while(Segment::literal).collect();
    let lead = |start: Vec<String>| {
        let path: PathBuf =
            ["/"].into_iter().chain(start.iter().map(String::as_str)).chain(stem.iter().copied()).collect();
        let real = Some((host.resolve)(&path)).filter(|real| *real != path)?;
        Some(rooted(&real, pattern.segments.get(stem.len()..)?))
    };
    host.places.of(&pattern.anchor).into_iter().filter_map(lead).collect()
}

pub fn rooted(path: &Path, rest: &[Segment]) -> PathPattern {
    let name = |part| match part {
        Component::Normal(name) => Some(Segment::Name(Glob(vec![name.to_string_lossy().into_owned()]))),
        _ => None,
    };
    PathPattern {
        anchor: Anchor::Root,
        segments: path.components().filter_map(name).chain(rest.iter().cloned()).collect(),
    }
}
