//! Records where the result of an import or an export differs from its source.

use serde::Serialize;

/// How the result differs from its source.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    /// The result permits less than its source here, or the same by other means.
    NotCarried,
    /// The result permits more than its source here.
    PermitsMore,
}

#[derive(Serialize)]
struct Loss {
    /// Where the source says it: `file:line`, or a file alone.
    at: String,
    change: LossKind,
    message: String,
}

/// The differences of one conversion, in the order in which they were found.
#[derive(Default, Serialize)]
pub struct Losses(Vec<Loss>);

impl Losses {
    /// Records a difference, unless it repeats the last one.
    pub fn add(&mut self, at: String, change: LossKind, message: String) {
        if self.0.last().is_none_or(|last| (&last.at, &last.message) != (&at, &message)) {
            self.0.push(Loss { at, change, message });
        }
    }

    /// Returns the lines for people. Those that permit more come last, where they are most likely to be seen.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let kinds = [(LossKind::NotCarried, "not carried"), (LossKind::PermitsMore, "permits more")];
        kinds.into_iter().flat_map(|(change, words)| {
            let each = self.0.iter().filter(move |loss| loss.change == change);
            each.map(move |Loss { at, message, .. }| {
                aee_plan::printable(&format!("{at}: {words}: {message}"))
            })
        })
    }
}
