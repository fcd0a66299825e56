//! Runs patterns as nondeterministic automata, and searches for text that some match and others do not.
//!
//! A path is its names, each after a [`SEPARATOR`]. A slash is a character of a name, which a URL sends
//! encoded.

use aee_lang::{Glob, Segment};
use foldhash::HashSet;
use smallvec::SmallVec;

use super::{Budget, BudgetExhausted};

pub const SEPARATOR: char = '\0';
/// An example has this text wherever a pattern leaves the choice.
pub const FILLER: &str = "example";
/// Keeping one state costs this many steps of the budget.
const STATE_COST: usize = 12;
/// A `**` segment takes this many steps: `OptionalPair`, a separator and `StarAcrossNames`.
const ANY_DEPTH_STEPS: usize = 3;
/// One search may keep this many states, counting each pattern's. This bounds its memory.
const MAX_STATES: usize = 500_000;

/// A set of indexes into a pattern's steps.
type Positions = SmallVec<[usize; 4]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum PatternStep {
    Char(char),
    /// This matches any run of characters within one name.
    StarInName,
    /// This matches any run of characters, separators included.
    StarAcrossNames,
    /// The next two steps may be left out.
    OptionalPair,
}

/// What is done to the text before it is matched.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Normalization {
    pub ignores_case: bool,
    /// A slash separates names.
    pub splits: bool,
    /// Each name ends at `;`, `?` or `#`, and a last name that is empty is dropped.
    pub trims: bool,
    /// This is appended to the text.
    pub tail: &'static str,
    /// A match also covers what is under it, if it has at least this many names.
    pub covers_from: Option<usize>,
}

/// A pattern for a path or a name, compiled to the steps of an automaton.
#[derive(PartialEq, Eq, Hash)]
pub struct Pattern {
    steps: Vec<PatternStep>,
    normalization: Normalization,
    /// Every match contains this, which rules most text out quickly.
    needle: String,
    /// Every match starts with this, but for a slash that splits. It takes one step for each character.
    stem: String,
}

/// The state of a pattern's automaton after some text.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct MatchState {
    /// These are the steps that the automaton may be at, in order.
    positions: Positions,
    /// This counts the names so far, up to `covers_from`.
    depth: usize,
    /// A path above the text has matched, so whatever follows matches too.
    covered: bool,
    /// The rest of this name is trimmed.
    is_trimming: bool,
    /// While the last name is empty, this says whether what came before it matched.
    matched_before_empty_name: Option<bool>,
}

impl Pattern {
    pub fn new(segments: &[Segment], normalization: Normalization) -> Self {
        let mut steps = Vec::with_capacity(64);
        for segment in segments {
            match segment {
                Segment::AnyDepth => steps.extend([
                    PatternStep::OptionalPair,
                    PatternStep::Char(SEPARATOR),
                    PatternStep::StarAcrossNames,
                ]),
                Segment::Name(glob) => {
                    steps.push(PatternStep::Char(SEPARATOR));
                    push_glob(glob, PatternStep::StarInName, normalization, &mut steps);
                }
            }
        }
        if normalization.trims {
            steps.pop_if(|last| *last == PatternStep::Char(SEPARATOR));
        }
        Self::from_steps(steps, normalization)
    }

    /// Compiles a pattern that is written with slashes and stars, as in `/**/*.git`.
    pub fn written(text: &str, normalization: Normalization) -> Self {
        let segment = |name: &str| match name {
            "**" => Segment::AnyDepth,
            _ => Segment::Name(Glob(name.split('*').map(str::to_owned).collect())),
        };
        Self::new(&text.split('/').skip(1).map(segment).collect::<Vec<_>>(), normalization)
    }

    /// Compiles the literal `start` and then `glob`, in which a star matches anything, separators included.
    pub fn like(start: &str, glob: &Glob, normalization: Normalization) -> Self {
        let mut steps: Vec<_> = start.chars().map(PatternStep::Char).collect();
        push_glob(glob, PatternStep::StarAcrossNames, normalization, &mut steps);
        Self::from_steps(steps, normalization)
    }

    fn from_steps(steps: Vec<PatternStep>, normalization: Normalization) -> Self {
        let plain =
            |step: &PatternStep| if let PatternStep::Char(c @ '\u{1}'..) = *step { Some(c) } else { None };
        let last_run = steps.rsplit(|step| plain(step).is_none()).find(|run| !run.is_empty());
        let needle = last_run
            .filter(|_| normalization.tail.is_empty())
            .into_iter()
            .flatten()
            .filter_map(plain)
            .collect();
        let is_exact = !normalization.ignores_case && !normalization.trims && normalization.tail.is_empty();
        let stem = steps.iter().map_while(|step| {
            if let (PatternStep::Char(c), true) = (step, is_exact) { Some(*c) } else { None }
        });
        Self { stem: stem.collect(), steps, normalization, needle }
    }

    pub fn matches(&self, text: &str) -> bool {
        let has_needle = self.needle.is_empty()
            || text.contains(&self.needle)
            || (self.normalization.ignores_case
                && text
                    .as_bytes()
                    .windows(self.needle.len())
                    .any(|run| run.eq_ignore_ascii_case(self.needle.as_bytes())));
        if !has_needle {
            return false;
        }
        self.accepts(self.state_after(text))
    }

    /// Runs the automaton over `text`.
    fn state_after(&self, text: &str) -> MatchState {
        let skipped = if text.starts_with(&self.stem) { self.stem.as_str() } else { "" };
        let depth = skipped.matches(SEPARATOR).count().min(self.normalization.covers_from.unwrap_or(0));
        let mut state = MatchState { depth, ..MatchState::default() };
        let mut scratch = Positions::new();
        self.add_reachable(skipped.chars().count(), &mut state.positions);
        state.positions.sort_unstable();
        for c in text.get(skipped.len()..).unwrap_or_default().chars() {
            if state.covered || state.is_dead() {
                break;
            }
            self.advance(&mut state, c, &mut scratch);
        }
        state
    }

    /// Adds step `at`, and each step that can be reached from it without a character.
    fn add_reachable(&self, mut at: usize, into: &mut Positions) {
        loop {
            into.push(at);
            at += match self.steps.get(at) {
                Some(PatternStep::StarInName | PatternStep::StarAcrossNames) => 1,
                Some(PatternStep::OptionalPair) => {
                    into.push(at + 1);
                    ANY_DEPTH_STEPS
                }
                _ => return,
            };
        }
    }

    fn is_at_end(&self, state: &MatchState) -> bool {
        state.positions.last() == Some(&self.steps.len())
            && state.depth >= self.normalization.covers_from.unwrap_or(0)
    }

    /// Feeds one character to the automaton. `scratch` saves an allocation.
    fn advance(&self, state: &mut MatchState, c: char, scratch: &mut Positions) {
        let c = normalize_char(c, self.normalization);
        if c == SEPARATOR {
            let ended = self.is_at_end(state);
            state.covered |= ended && self.normalization.covers_from.is_some();
            state.depth = self.normalization.covers_from.map_or(0, |least| least.min(state.depth + 1));
            state.is_trimming = false;
            state.matched_before_empty_name = self.normalization.trims.then_some(ended);
        } else if self.normalization.trims && (state.is_trimming || matches!(c, ';' | '?' | '#')) {
            state.is_trimming = true;
            return;
        } else {
            state.matched_before_empty_name = None;
        }
        scratch.clear();
        for &at in state.positions.iter().filter(|_| !state.covered) {
            match self.steps.get(at) {
                Some(PatternStep::Char(wanted)) if *wanted == c => self.add_reachable(at + 1, scratch),
                Some(PatternStep::StarInName) if c != SEPARATOR => self.add_reachable(at, scratch),
                Some(PatternStep::StarAcrossNames) => self.add_reachable(at, scratch),
                _ => {}
            }
        }
        scratch.sort_unstable();
        scratch.dedup();
        std::mem::swap(&mut state.positions, scratch);
    }

    fn accepts(&self, mut state: MatchState) -> bool {
        for c in self.normalization.tail.chars() {
            self.advance(&mut state, c, &mut Positions::new());
        }
        state.covered || state.matched_before_empty_name.unwrap_or_else(|| self.is_at_end(&state))
    }

    /// Returns whether the pattern matches whatever comes next.
    fn matches_any_suffix(&self, state: &MatchState) -> bool {
        let last = self.steps.len().wrapping_sub(1);
        state.covered
            || (self.steps.last() == Some(&PatternStep::StarAcrossNames)
                && !self.normalization.trims
                && state.positions.contains(&last))
    }

    /// Returns matches that a person would think of, the likeliest first.
    fn examples(&self) -> impl Iterator<Item = String> {
        let example = |is_deep: &dyn Fn(usize) -> bool| {
            let mut text = String::new();
            let mut steps = self.steps.iter().enumerate();
            while let Some((at, step)) = steps.next() {
                match step {
                    PatternStep::Char(c) => text.push(*c),
                    PatternStep::OptionalPair if is_deep(at) => {}
                    PatternStep::OptionalPair => drop(steps.nth(1)),
                    _ => text.push_str(FILLER),
                }
            }
            text.truncate(text.strip_suffix(self.normalization.tail).map_or(text.len(), str::len));
            text
        };
        (0..4).map(move |kind| match kind {
            0 => example(&|at| at + ANY_DEPTH_STEPS == self.steps.len()),
            1 => example(&|_| true),
            2 => example(&|_| false),
            _ => format!("{}{SEPARATOR}{FILLER}", example(&|_| false)),
        })
    }
}

impl MatchState {
    fn is_dead(&self) -> bool {
        self.positions.is_empty() && !self.covered && self.matched_before_empty_name != Some(true)
    }
}

fn normalize_char(c: char, normalization: Normalization) -> char {
    match c {
        '/' if normalization.splits => SEPARATOR,
        _ if normalization.ignores_case => c.to_ascii_lowercase(),
        _ => c,
    }
}

fn push_glob(glob: &Glob, star: PatternStep, normalization: Normalization, steps: &mut Vec<PatternStep>) {
    for (position, piece) in glob.0.iter().enumerate() {
        if position > 0 {
            steps.push(star);
        }
        steps.extend(piece.chars().map(|c| PatternStep::Char(normalize_char(c, normalization))));
    }
}

/// Splits a path into literal segments.
pub fn names_in(text: &str) -> Vec<Segment> {
    text.split(SEPARATOR).skip(1).map(|name| Segment::Name(Glob(vec![name.to_owned()]))).collect()
}

/// Returns text that matches just the patterns that are wanted. That is an example of one of them if any
/// fits, and otherwise the shortest text that a breadth-first search over all the automata finds.
pub fn find(demands: &[(&Pattern, bool)], budget: &mut Budget) -> Result<Option<String>, BudgetExhausted> {
    let wanted =
        demands.iter().filter(|(_, wanted)| *wanted).take(3).flat_map(|(pattern, _)| pattern.examples());
    for text in wanted.chain([FILLER.to_owned()]) {
        budget.spend(demands.len() + text.len())?;
        if demands.iter().all(|(pattern, wanted)| pattern.matches(&text) == *wanted) {
            return Ok(Some(text));
        }
    }
    let stems = demands.iter().filter(|(pattern, wanted)| *wanted && !pattern.normalization.splits);
    let stem =
        stems.map(|(pattern, _)| pattern.stem.as_str()).max_by_key(|stem| stem.len()).unwrap_or_default();
    let start: Vec<_> = demands.iter().map(|(pattern, _)| pattern.state_after(stem)).collect();
    let mut seen = HashSet::from_iter([start.clone()]);
    let mut scratch = Positions::new();
    // Each entry has its states, the index of the entry that it follows, and the character between them.
    let mut reached = vec![(start, 0, SEPARATOR)];
    let mut next = 0;
    while let Some(states) = reached.get_mut(next).map(|(states, ..)| std::mem::take(states)) {
        if demands
            .iter()
            .zip(&states)
            .all(|((pattern, wanted), state)| pattern.accepts(state.clone()) == *wanted)
        {
            let steps = std::iter::successors(Some(next), |at| reached.get(*at).map(|(_, from, _)| *from));
            let backward: Vec<_> =
                steps.take_while(|at| *at > 0).filter_map(|at| Some(reached.get(at)?.2)).collect();
            return Ok(Some(stem.chars().chain(backward.into_iter().rev()).collect()));
        }
        for c in candidate_chars(demands, &states) {
            budget.spend(states.iter().map(|state| state.positions.len() + STATE_COST).sum())?;
            let after = demands.iter().zip(&states).map(|((pattern, wanted), state)| {
                let mut state = state.clone();
                pattern.advance(&mut state, c, &mut scratch);
                let is_lost = if *wanted { state.is_dead() } else { pattern.matches_any_suffix(&state) };
                (!is_lost).then(|| if state.is_dead() { MatchState::default() } else { state })
            });
            if let Some(after) = after.collect::<Option<Vec<_>>>().filter(|after| seen.insert(after.clone()))
            {
                reached.push((after, next, c));
            }
        }
        next += 1;
        if reached.len() * demands.len() > MAX_STATES {
            return Err(BudgetExhausted);
        }
    }
    Ok(None)
}

/// Returns the characters that are worth trying next. One that only unwanted patterns wait for is never
/// better than one that no pattern waits for.
fn candidate_chars(demands: &[(&Pattern, bool)], states: &[MatchState]) -> Vec<char> {
    let mut tried = Vec::new();
    let mut awaited = Vec::new();
    let mut marks = Vec::new();
    let mut is_free = true;
    for ((pattern, wanted), state) in demands.iter().zip(states) {
        let normalization = pattern.normalization;
        let mut has_star = state.covered || state.is_trimming;
        for step in state.positions.iter().filter_map(|at| pattern.steps.get(*at)) {
            let PatternStep::Char(c) = *step else {
                has_star |= *step != PatternStep::OptionalPair;
                continue;
            };
            awaited.push(c.to_ascii_lowercase());
            if *wanted {
                tried.push(c);
                if normalization.ignores_case {
                    marks.push(c.to_ascii_uppercase());
                }
            }
        }
        is_free &= has_star || !wanted;
        if normalization.splits {
            marks.push('/');
        }
        if normalization.trims {
            marks.extend([';', '?']);
        }
    }
    let fresh =
        ('x'..='z').chain('a'..='w').chain('0'..='9').chain('\u{4e00}'..).find(|c| !awaited.contains(c));
    if is_free {
        tried.extend(fresh);
    }
    tried.push(SEPARATOR);
    tried.extend(marks);
    let mut distinct = HashSet::default();
    tried.retain(|c| distinct.insert(*c));
    tried
}
