//! Holds a launch to `--within`: the policies are compared again as this host's links make them.

use std::path::{Path, PathBuf};

use aee_compare::Way;
use aee_lang::{Effect, Kind, PathPattern, Places, Policy, Segment};
use aee_plan::{Architecture, FileRule, Plan};

use crate::difference::Difference;
use crate::launch::{Launch, LoadError, load_with};
use crate::render;
use crate::rules::{absolute_pattern, as_file_deny};

/// The files that a plan's grants reach through links, each with its rule's position among the file rules.
type LinkedFiles = Vec<(usize, PathBuf)>;

/// What only the shim knows.
pub struct HostFilesystem<'a> {
    pub places: Places,
    pub reached: &'a dyn Fn(&Plan) -> Result<LinkedFiles, String>,
    /// Where a path leads, even to a file that is missing.
    pub resolve: &'a dyn Fn(&Path) -> PathBuf,
}

/// The ceiling's files become controls. The plan gains its denies on files and addresses, since links and names can lead anywhere.
pub fn hold_within(
    mut launch: Launch,
    ceiling: &Path,
    host: &HostFilesystem<'_>,
) -> Result<Launch, LoadError> {
    let outer = load_with(&[ceiling.to_owned()], [])?;
    let refused =
        |reason: String| LoadError::Ceiling { path: ceiling.to_owned(), reason, rendered: String::new() };
    let resolved = |Launch { plan, policy, .. }: &Launch| {
        let policy =
            policy.clone().ok_or("--within compares sources, so it takes no built plan".to_owned())?;
        Ok(with_link_targets(policy, &(host.reached)(plan)?, host))
    };
    let (outer_policy, inner_policy) =
        (resolved(&outer).map_err(refused)?, resolved(&launch).map_err(refused)?);
    let mut difference = Difference::between(&outer_policy, &inner_policy, &host.places);
    let can_be_added = |widening: &mut aee_compare::Widening<'_>| {
        widening.way == Way::Resolved && widening.narrower.is_some_and(|rule| rule.effect == Effect::Deny)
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
    let on_files = added.rules.iter().filter_map(as_file_deny).collect::<Vec<_>>();
    added.rules = [on_files, denies].concat();
    let mut added = aee_backends::lower(&added, Architecture::NATIVE)?;
    let existing = &launch.plan.files.rules;
    let is_alike = |a: &FileRule, b: &FileRule| {
        (a.effect, a.access, &a.paths, &a.except) == (b.effect, b.access, &b.paths, &b.except)
            && (&a.unless, a.if_harmful) == (&b.unless, b.if_harmful)
    };
    added.files.rules.retain(|rule| !existing.iter().any(|known| is_alike(known, rule)));
    if !(added.files.rules.is_empty() && added.network.connect.is_empty()) {
        launch.plan = aee_backends::join(launch.plan, added)?;
    }
    launch.controls.extend(outer.controls);
    Ok(launch)
}

/// Each rule on files also names where its paths lead.
fn with_link_targets(mut policy: Policy, reached: &[(usize, PathBuf)], host: &HostFilesystem<'_>) -> Policy {
    let follow = |patterns: &mut Vec<PathPattern>| {
        let targets: Vec<_> = patterns.iter().flat_map(|pattern| link_targets(pattern, host)).collect();
        patterns.extend(targets);
    };
    let mut positions = 0..;
    for rule in &mut policy.rules {
        match &mut rule.kind {
            Kind::Directories { paths, .. } => follow(paths),
            Kind::Files { paths, .. } | Kind::HarmfulWrites(paths) => {
                let position = positions.next();
                let existing = reached.iter().filter(|(rule, _)| Some(*rule) == position);
                paths.list.extend(existing.map(|(_, path)| absolute_pattern(path, &[])));
                (rule.effect == Effect::Deny).then(|| follow(&mut paths.list));
                follow(&mut paths.except);
            }
            _ => {}
        }
    }
    policy
}

fn link_targets(pattern: &PathPattern, host: &HostFilesystem<'_>) -> Vec<PathPattern> {
    let stem: Vec<_> = pattern.segments.iter().map_while(Segment::literal).collect();
    let resolve_from = |start: Vec<String>| {
        let path: PathBuf =
            ["/"].into_iter().chain(start.iter().map(String::as_str)).chain(stem.iter().copied()).collect();
        let real = Some((host.resolve)(&path)).filter(|real| *real != path)?;
        Some(absolute_pattern(&real, pattern.segments.get(stem.len()..)?))
    };
    host.places.of(&pattern.anchor).into_iter().filter_map(resolve_from).collect()
}
