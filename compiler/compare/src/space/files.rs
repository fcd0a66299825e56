//! Builds a space for each action on files and sockets.
//!
//! Anchors are resolved first, so two rules that name one path in different ways compare as equal.

use aee_lang::{Anchor, FileAction, Glob, Kind, PathPattern, Places, Policy, Request, Segment, Unless};

use super::{Clause, ClauseRole, PolicyPair, RequestSpace, SpaceKind, not_excepted, roles};
use crate::logic::{
    Assignment, Budget, BudgetExhausted, Formula, Normalization, Pattern, RequestPart, all, any, flag,
    names_in, text,
};

pub fn spaces<'a>(
    pair: &PolicyPair<'a>,
    budget: &mut Budget,
) -> Result<Vec<RequestSpace<'a>>, BudgetExhausted> {
    let places = pair.places;
    let space = |action| {
        let sides = pair.sides(budget, |policy| clauses(policy, places, action))?;
        let spell = move |assignment: &Assignment, clause: &Clause<'_>| {
            let variables = match &clause.rule.kind {
                Kind::Files { paths, .. } => {
                    paths.list.iter().filter(|path| path.segments.is_empty()).collect()
                }
                _ => Vec::new(),
            };
            let anchors = variables
                .into_iter()
                .map(|path| &path.anchor)
                .filter(|anchor| matches!(anchor, Anchor::Variable(_) | Anchor::Program(_)));
            vec![
                Request::File(action, anchored(assignment.text(&RequestPart::Path), anchors, places))
                    .to_string(),
            ]
        };
        Ok(RequestSpace {
            kind: SpaceKind::Files(action),
            ..RequestSpace::new(sides, plain_path(RequestPart::Path), Box::new(spell))
        })
    };
    [FileAction::Write, FileAction::Exec, FileAction::Read, FileAction::Socket]
        .into_iter()
        .map(space)
        .collect()
}

/// Returns the formula that `part` is an absolute path with no empty name, `.` or `..`.
pub fn plain_path(part: RequestPart) -> Formula {
    let has = |pattern| text(part.clone(), Pattern::written(pattern, Normalization::default()));
    all([has("/**"), !has("/**//**"), !has("/**/./**"), !has("/**/../**")])
}

/// Returns `path` as a person would write it: as one of `variables`, or from the workspace, the home or the
/// root.
pub fn anchored<'a>(path: &str, variables: impl Iterator<Item = &'a Anchor>, places: &Places) -> PathPattern {
    let segments = names_in(path);
    let from = |anchor: &Anchor| {
        let [start] = <[_; 1]>::try_from(places.paths_of(anchor)).ok().filter(|[start]| !start.is_empty())?;
        let rest = segments.strip_prefix(literal(start).as_slice())?;
        (rest.is_empty() || !matches!(anchor, Anchor::Variable(_) | Anchor::Program(_)))
            .then(|| PathPattern { anchor: anchor.clone(), segments: rest.to_vec() })
    };
    let relative =
        variables.filter_map(from).chain([Anchor::Workspace, Anchor::Home].iter().filter_map(from)).next();
    relative.unwrap_or(PathPattern { anchor: Anchor::Root, segments })
}

fn literal(names: Vec<String>) -> Vec<Segment> {
    names.into_iter().map(|name| Segment::Name(Glob(vec![name]))).collect()
}

/// Returns the pattern from the root, once for each place that its anchor stands for.
fn absolute(pattern: &PathPattern, places: &Places) -> impl Iterator<Item = Vec<Segment>> {
    places
        .paths_of(&pattern.anchor)
        .into_iter()
        .map(|start| [literal(start), pattern.segments.clone()].concat())
}

/// Returns the formula that the path is, or is under, a match of at least `least` names.
fn under(part: RequestPart, segments: &[Segment], least: usize) -> Formula {
    text(part, Pattern::new(segments, Normalization { covers_from: Some(least), ..Normalization::default() }))
}

/// Returns the formula that `part` is, or is under, a match of `pattern`.
pub fn covers(part: &RequestPart, pattern: &PathPattern, places: &Places) -> Formula {
    any(absolute(pattern, places).map(|segments| under(part.clone(), &segments, 0)))
}

fn key(segments: &[Segment]) -> String {
    segments.iter().map_while(Segment::literal).flat_map(|name| [name, "/"]).collect()
}

fn clauses<'a>(policy: &'a Policy, places: &Places, asked: FileAction) -> Vec<Clause<'a>> {
    // A directory of the sandbox's own hides the host's from every grant above it, and so in effect does
    // /dev. Each is a floor here: a grant reaches inside it only by a match that is at least as deep.
    let directories = policy.rules.iter().flat_map(|rule| match &rule.kind {
        Kind::Directories { paths, .. } => paths.as_slice(),
        _ => &[],
    });
    let private = directories.flat_map(|path| absolute(path, places)).map(|path| (path.len(), path));
    let floors = private.chain([(2, literal(vec!["dev".to_owned()]))]);
    let floors: Vec<_> =
        floors.map(|(depth, path)| (depth, key(&path), under(RequestPart::Path, &path, 0))).collect();

    let mut clauses = Vec::new();
    for (rule, kind, role) in roles(policy) {
        let (actions, paths, spared) = match kind {
            Kind::Files { actions, paths } => (actions.as_slice(), paths, rule.unless.as_slice()),
            Kind::HarmfulWrites(paths) => (&[FileAction::Write][..], paths, &[Unless::Harmless][..]),
            _ => continue,
        };
        let includes =
            |wide, narrow| wide == narrow || (narrow == FileAction::Read && wide != FileAction::Socket);
        let names_it = |&action| {
            if role == ClauseRole::Grant { includes(action, asked) } else { includes(asked, action) }
        };
        if !actions.iter().any(names_it) {
            continue;
        }
        let excepted = not_excepted(paths, |pattern| covers(&RequestPart::Path, pattern, places));
        let unless = all(spared.iter().map(|kind| flag(RequestPart::Write(*kind), false)).chain([excepted]));
        for (target, pattern) in paths.list.iter().enumerate() {
            for segments in absolute(pattern, places) {
                let key = key(&segments);
                let names = segments.iter().filter(|one| **one != Segment::AnyDepth).count();
                let deeper = floors.iter().filter(|(depth, floor, _)| {
                    role == ClauseRole::Grant
                        && *depth > names
                        && (floor.starts_with(&key) || key.starts_with(floor))
                });
                let shows = deeper.map(|(depth, _, inside)| {
                    let reaches =
                        (names < segments.len()).then(|| under(RequestPart::Path, &segments, *depth));
                    any([!inside.clone()].into_iter().chain(reaches))
                });
                let formula =
                    all([under(RequestPart::Path, &segments, 0), unless.clone()].into_iter().chain(shows));
                clauses.push(Clause::new(rule, role, target, key, formula));
            }
        }
    }
    clauses
}
