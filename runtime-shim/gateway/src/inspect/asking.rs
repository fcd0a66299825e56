//! Words the question about an inspected request that `ask` rules hold.

use aee_plan::Origin;

use super::head::RequestHead;
use super::operation::Operation;
use crate::question::Question;

/// A question shows every operation that it would let through, so their number is bounded.
const MAX_OPERATIONS: usize = 20;
const MAX_DETAIL_CHARS: usize = 2000;

#[derive(Debug, thiserror::Error)]
#[error("more than {MAX_OPERATIONS} of its parts need approval; send fewer at once")]
pub struct TooManyOperations;

/// Returns the question about the operations in `held`, or `None` if there are none.
pub fn question_about(
    held: &[(Operation, &Origin)],
    head: Option<&RequestHead>,
) -> Result<Option<Question>, TooManyOperations> {
    let Some((_, rule)) = held.first() else { return Ok(None) };
    if held.len() > MAX_OPERATIONS {
        return Err(TooManyOperations);
    }
    let operations = || held.iter().map(|(operation, _)| operation);
    let values = operations().filter(|operation| !operation.values.is_empty());
    let values = values.filter_map(|operation| serde_json::to_string(&operation.values).ok());
    let query = head.and_then(|head| head.query.as_ref()).map(|query| format!("?{query}"));
    let size = head.and_then(|head| match head.size {
        Some(0) => None,
        size => Some(
            size.map_or_else(|| "(a body of unknown size)".to_owned(), |size| format!("(body: {size} B)")),
        ),
    });
    let mut detail = query.into_iter().chain(size).chain(values).collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = detail.char_indices().nth(MAX_DETAIL_CHARS) {
        detail.replace_range(end.., &format!(" ... and {} more bytes", detail.len() - end));
    }
    let is_download = operations().all(|operation| operation.service.row().is_download);
    let request = operations().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
    Ok(Some(Question { detail, is_download, ..Question::new(request, rule) }))
}
