//! Patterns as automata, and a search for text that some match and others do not.
//!
//! A path is its names, each after a [`SEPARATOR`]. A slash is a character of a name, which a URL sends encoded.

use aee_lang::{Glob, Segment};
use foldhash::HashSet;
use smallvec::SmallVec;

use super::{Budget, Exhausted};

pub const SEPARATOR: char = '\0';
/// Stands where a pattern leaves the choice.
pub const FILLER: &str = "example";
/// What a state costs to keep, in steps.
const STATE_COST: usize = 12;
/// For one search, counting each pattern's. This bounds its memory.
const MAX_STATES: usize = 500_000;

type Positions = SmallVec<[usize; 4]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Char(char),
    /// Any run of characters within one name.
    Within,
    /// Any run of characters.
    Across,
    /// The next two steps may be left out.
    Maybe,
}

/// What is done to the text before it is matched.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Reading {
    pub ignores_case: bool,
    /// A slash separates names.
    pub splits: bool,
    /// Each name ends at `;`, `?` or `#`, and a last name that is empty is dropped.
    pub trims: bool,
    /// Added at the end.
    pub tail: &'static str,
    /// A match also covers what is under it, if it has at least this many names.
    pub covers_from: Option<usize>,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Pattern {
    steps: Vec<Step>,
    reading: Reading,
    /// Every match holds this, which rules most text out at a glance.
    needle: String,
    /// Every match starts with this, but for a slash that splits. It takes one step for each character.
    stem: String,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct State {
    /// In order.
    at: Positions,
    depth: usize,
    covered: bool,
    /// The rest of this name is trimmed.
    cut: bool,
    /// While the last name is empty, whether what came before it matched.
    before: Option<bool>,
}

impl Pattern {
    pub fn new(segments: &[Segment], reading: Reading) -> Self {
        let mut steps = Vec::with_capacity(64);
        for segment in segments {
            match segment {
                Segment::AnyDepth => steps.extend([Step::Maybe, Step::Char(SEPARATOR), Step::Across]),
                Segment::Name(glob) => {
                    steps.push(Step::Char(SEPARATOR));
                    spell(glob, Step::Within, reading, &mut steps);
                }
            }
        }
        if reading.trims {
            steps.pop_if(|last| *last == Step::Char(SEPARATOR));
        }
        Self::of(steps, reading)
    }

    /// Written with slashes and stars, as in `/**/*.git`.
    pub fn written(text: &str, reading: Reading) -> Self {
        let segment = |name: &str| match name {
            "**" => Segment::AnyDepth,
            _ => Segment::Name(Glob(name.split('*').map(str::to_owned).collect())),
        };
        Self::new(&text.split('/').skip(1).map(segment).collect::<Vec<_>>(), reading)
    }

    /// For text in which a star matches anything.
    pub fn like(start: &str, glob: &Glob, reading: Reading) -> Self {
        let mut steps: Vec<_> = start.chars().map(Step::Char).collect();
        spell(glob, Step::Across, reading, &mut steps);
        Self::of(steps, reading)
    }

    fn of(steps: Vec<Step>, reading: Reading) -> Self {
        let plain = |step: &Step| if let Step::Char(c @ '\u{1}'..) = *step { Some(c) } else { None };
        let last_run = steps.rsplit(|step| plain(step).is_none()).find(|run| !run.is_empty());
        let needle =
            last_run.filter(|_| reading.tail.is_empty()).into_iter().flatten().filter_map(plain).collect();
        let is_exact = !reading.ignores_case && !reading.trims && reading.tail.is_empty();
        let stem = steps
            .iter()
            .map_while(|step| if let (Step::Char(c), true) = (step, is_exact) { Some(*c) } else { None });
        Self { stem: stem.collect(), steps, reading, needle }
    }

    pub fn matches(&self, text: &str) -> bool {
        let has_needle = self.needle.is_empty()
            || text.contains(&self.needle)
            || (self.reading.ignores_case
                && text
                    .as_bytes()
                    .windows(self.needle.len())
                    .any(|run| run.eq_ignore_ascii_case(self.needle.as_bytes())));
        if !has_needle {
            return false;
        }
        self.accepts(self.after(text))
    }

    fn after(&self, text: &str) -> State {
        let skipped = if text.starts_with(&self.stem) { self.stem.as_str() } else { "" };
        let depth = skipped.matches(SEPARATOR).count().min(self.reading.covers_from.unwrap_or(0));
        let (mut state, mut spare) = (State { depth, ..State::default() }, Positions::new());
        self.enter(skipped.chars().count(), &mut state.at);
        state.at.sort_unstable();
        for c in text.get(skipped.len()..).unwrap_or_default().chars() {
            if state.covered || state.is_dead() {
                break;
            }
            self.advance(&mut state, c, &mut spare);
        }
        state
    }

    fn enter(&self, mut at: usize, into: &mut Positions) {
        loop {
            into.push(at);
            at += match self.steps.get(at) {
                Some(Step::Within | Step::Across) => 1,
                Some(Step::Maybe) => {
                    into.push(at + 1);
                    3
                }
                _ => return,
            };
        }
    }

    fn is_at_end(&self, state: &State) -> bool {
        state.at.last() == Some(&self.steps.len()) && state.depth >= self.reading.covers_from.unwrap_or(0)
    }

    fn advance(&self, state: &mut State, c: char, spare: &mut Positions) {
        let c = read(c, self.reading);
        if c == SEPARATOR {
            let ended = self.is_at_end(state);
            state.covered |= ended && self.reading.covers_from.is_some();
            state.depth = self.reading.covers_from.map_or(0, |least| least.min(state.depth + 1));
            (state.cut, state.before) = (false, self.reading.trims.then_some(ended));
        } else if self.reading.trims && (state.cut || matches!(c, ';' | '?' | '#')) {
            state.cut = true;
            return;
        } else {
            state.before = None;
        }
        spare.clear();
        for &at in state.at.iter().filter(|_| !state.covered) {
            match self.steps.get(at) {
                Some(Step::Char(wanted)) if *wanted == c => self.enter(at + 1, spare),
                Some(Step::Within) if c != SEPARATOR => self.enter(at, spare),
                Some(Step::Across) => self.enter(at, spare),
                _ => {}
            }
        }
        spare.sort_unstable();
        spare.dedup();
        std::mem::swap(&mut state.at, spare);
    }

    fn accepts(&self, mut state: State) -> bool {
        self.reading.tail.chars().for_each(|c| self.advance(&mut state, c, &mut Positions::new()));
        state.covered || state.before.unwrap_or_else(|| self.is_at_end(&state))
    }

    /// Whether it matches whatever comes next.
    fn is_certain(&self, state: &State) -> bool {
        let last = self.steps.len().wrapping_sub(1);
        state.covered
            || (self.steps.last() == Some(&Step::Across) && !self.reading.trims && state.at.contains(&last))
    }

    /// Matches that a person would think of, the likeliest first.
    fn examples(&self) -> impl Iterator<Item = String> {
        let spell = |is_deep: &dyn Fn(usize) -> bool| {
            let (mut text, mut steps) = (String::new(), self.steps.iter().enumerate());
            while let Some((at, step)) = steps.next() {
                match step {
                    Step::Char(c) => text.push(*c),
                    Step::Maybe if is_deep(at) => {}
                    Step::Maybe => drop(steps.nth(1)),
                    _ => text.push_str(FILLER),
                }
            }
            text.truncate(text.strip_suffix(self.reading.tail).map_or(text.len(), str::len));
            text
        };
        (0..4).map(move |kind| match kind {
            0 => spell(&|at| at + 3 == self.steps.len()),
            1 => spell(&|_| true),
            2 => spell(&|_| false),
            _ => format!("{}{SEPARATOR}{FILLER}", spell(&|_| false)),
        })
    }
}

impl State {
    fn is_dead(&self) -> bool {
        self.at.is_empty() && !self.covered && self.before != Some(true)
    }
}

fn read(c: char, reading: Reading) -> char {
    match c {
        '/' if reading.splits => SEPARATOR,
        _ if reading.ignores_case => c.to_ascii_lowercase(),
        _ => c,
    }
}

fn spell(glob: &Glob, star: Step, reading: Reading, steps: &mut Vec<Step>) {
    for (position, piece) in glob.0.iter().enumerate() {
        steps.extend((position > 0).then_some(star));
        steps.extend(piece.chars().map(|c| Step::Char(read(c, reading))));
    }
}

pub fn names_in(text: &str) -> Vec<Segment> {
    text.split(SEPARATOR).skip(1).map(|name| Segment::Name(Glob(vec![name.to_owned()]))).collect()
}

/// Text that matches just the patterns that are wanted: an example of one, or else the shortest.
pub fn find(demands: &[(&Pattern, bool)], budget: &mut Budget) -> Result<Option<String>, Exhausted> {
    let wanted =
        demands.iter().filter(|(_, wanted)| *wanted).take(3).flat_map(|(pattern, _)| pattern.examples());
    for text in wanted.chain([FILLER.to_owned()]) {
        budget.spend(demands.len() + text.len())?;
        if demands.iter().all(|(pattern, wanted)| pattern.matches(&text) == *wanted) {
            return Ok(Some(text));
        }
    }
    let stems = demands.iter().filter(|(pattern, wanted)| *wanted && !pattern.reading.splits);
    let stem =
        stems.map(|(pattern, _)| pattern.stem.as_str()).max_by_key(|stem| stem.len()).unwrap_or_default();
    let start: Vec<_> = demands.iter().map(|(pattern, _)| pattern.after(stem)).collect();
    let (mut seen, mut spare) = (HashSet::from_iter([start.clone()]), Positions::new());
    // Each with the one that it follows, and the character between them.
    let (mut reached, mut next) = (vec![(start, 0, SEPARATOR)], 0);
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
        for c in worth_trying(demands, &states) {
            budget.spend(states.iter().map(|state| state.at.len() + STATE_COST).sum())?;
            let after = demands.iter().zip(&states).map(|((pattern, wanted), state)| {
                let mut state = state.clone();
                pattern.advance(&mut state, c, &mut spare);
                let is_lost = if *wanted { state.is_dead() } else { pattern.is_certain(&state) };
                (!is_lost).then(|| if state.is_dead() { State::default() } else { state })
            });
            if let Some(after) = after.collect::<Option<Vec<_>>>().filter(|after| seen.insert(after.clone()))
            {
                reached.push((after, next, c));
            }
        }
        next += 1;
        if reached.len() * demands.len() > MAX_STATES {
            return Err(Exhausted);
        }
    }
    Ok(None)
}

/// A character that only unwanted patterns wait for is never better than one that none does.
fn worth_trying(demands: &[(&Pattern, bool)], states: &[State]) -> Vec<char> {
    let (mut tried, mut awaited, mut marks, mut is_free) = (Vec::new(), Vec::new(), Vec::new(), true);
    for ((pattern, wanted), state) in demands.iter().zip(states) {
        let (reading, mut has_star) = (pattern.reading, state.covered || state.cut);
        for step in state.at.iter().filter_map(|at| pattern.steps.get(*at)) {
            let Step::Char(c) = *step else {
                has_star |= *step != Step::Maybe;
                continue;
            };
            awaited.push(c.to_ascii_lowercase());
            tried.extend(wanted.then_some(c));
            marks.extend((*wanted && reading.ignores_case).then_some(c.to_ascii_uppercase()));
        }
        is_free &= has_star || !wanted;
        marks.extend(reading.splits.then_some('/'));
        marks.extend([';', '?'].into_iter().filter(|_| reading.trims));
    }
    let fresh =
        ('x'..='z').chain('a'..='w').chain('0'..='9').chain('\u{4e00}'..).find(|c| !awaited.contains(c));
    tried.extend(fresh.filter(|_| is_free).into_iter().chain([SEPARATOR]).chain(marks));
    let mut distinct = HashSet::default();
    tried.retain(|c| distinct.insert(*c));
    tried
}
