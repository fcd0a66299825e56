//! Folds a timeline: the lines that matter most stay, and each stretch between them becomes one row.

use std::collections::BTreeMap;

use crate::timeline::{Moment, MomentKind};
use crate::words::counts;

pub enum TimelineRow<'a> {
    Single(&'a Moment),
    Stretch(&'a [Moment]),
}

/// Keeps at most `most` lines on their own. Routine lines are among them only in a timeline of at most
/// `most_unfolded`.
pub fn fold(moments: &[Moment], most: usize, most_unfolded: usize) -> Vec<TimelineRow<'_>> {
    if moments.len() <= most_unfolded {
        return moments.iter().map(TimelineRow::Single).collect();
    }
    let mut notable = BTreeMap::<MomentKind, Vec<usize>>::new();
    for (index, moment) in moments.iter().enumerate().filter(|(_, moment)| !moment.kind.is_routine()) {
        notable.entry(moment.kind).or_default().push(index);
    }
    let mut kept = Vec::new();
    let mut later: usize = notable.values().map(Vec::len).sum();
    for indexes in notable.values() {
        // A flood of one kind leaves up to half of the room to the kinds after it.
        later -= indexes.len();
        let room = most - kept.len();
        let count = indexes.len().min(room - later.min(room / 2));
        kept.extend((0..count).filter_map(|step| indexes.get(step * indexes.len() / count).copied()));
    }
    kept.sort_unstable();
    let mut rows = Vec::new();
    let mut start = 0;
    for index in kept.into_iter().chain([moments.len()]) {
        match moments.get(start..index).unwrap_or_default() {
            [] => {}
            [only] => rows.push(TimelineRow::Single(only)),
            stretch => rows.push(TimelineRow::Stretch(stretch)),
        }
        rows.extend(moments.get(index).map(TimelineRow::Single));
        start = index + 1;
    }
    rows
}

/// Counts the lines of a stretch by kind.
pub fn describe(stretch: &[Moment]) -> String {
    let mut kinds = BTreeMap::<MomentKind, u64>::new();
    for moment in stretch {
        let kind = if moment.kind.is_program() { MomentKind::Program } else { moment.kind };
        *kinds.entry(kind).or_default() += 1;
    }
    counts(kinds.into_iter().map(|(kind, count)| (count, kind.words().1)))
}

/// Returns the first program or command of a stretch, which usually explains the rest of it, or else its first line.
pub fn lead(stretch: &[Moment]) -> &str {
    let program = stretch.iter().find(|moment| moment.kind.is_program() || moment.kind == MomentKind::Exec);
    program.or(stretch.first()).map_or("", |moment| &moment.text)
}
