//! What an import or an export could not carry as it was.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    /// The result permits less than its source here, or the same by other means.
    NotCarried,
    PermitsMore,
}

#[derive(Serialize)]
struct Loss {
    /// `file:line`, or a file alone.
    at: String,
    change: LossKind,
    message: String,
}

#[derive(Default, Serialize)]
pub struct Losses(Vec<Loss>);

impl Losses {
    pub fn add(&mut self, at: String, change: LossKind, message: String) {
        if self.0.last().is_none_or(|last| (&last.at, &last.message) != (&at, &message)) {
            self.0.push(Loss { at, change, message });
        }
    }

    /// What permits more comes last, where it is seen.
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
