//! Words the question about an inspected request that `ask` rules hold.

use std::time::Duration;

use aee_plan::Origin;

use super::body::RequestBody;
use super::head::RequestHead;
use super::operation::Operation;
use crate::question::Question;

/// A question shows every operation that it would let through, so their number is bounded.
pub const MAX_OPERATIONS: usize = 20;
const MAX_DETAIL_CHARS: usize = 2000;
const MAX_EXCERPT_BYTES: usize = 16 << 10;
/// A client may send the rest of its body only once it has a reply, so the question does not wait longer for it.
const EXCERPT_TIME: Duration = Duration::from_millis(500);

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

    let is_download = operations().all(|operation| operation.service.row().is_download);
    let request = operations().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
    let question =
        Question { detail: detail(operations(), head), is_download, ..Question::new(request, rule) };
    let [(package, _)] = held else { return Ok(Some(question)) };
    let covering = |name: &String| {
        Operation { name: Some(name.clone()), ..Operation::new(package.service, package.target.clone()) }
            .to_string()
    };
    let is_for_a_package = package.is_for_a_package();
    Ok(Some(Question {
        covered_by: package.needed_by.iter().map(covering).collect(),
        detail: if is_for_a_package {
            "(and the packages that it needs)".to_owned()
        } else {
            question.detail
        },
        is_for_a_package,
        ..question
    }))
}

/// Returns what the user is shown of a request besides its phrase: its query, its size and its arguments.
pub fn detail<'a>(operations: impl IntoIterator<Item = &'a Operation>, head: Option<&RequestHead>) -> String {
    let values = operations.into_iter().filter(|operation| !operation.values.is_empty());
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
    detail
}

/// Reads the start of the body, and returns it as text that says so if there is more.
pub async fn body_excerpt(head: &RequestHead, request_body: &mut RequestBody) -> String {
    let mut has_more = true;
    let read = async {
        while has_more && request_body.buffered.len() <= MAX_EXCERPT_BYTES {
            has_more = request_body.read_more().await.is_ok_and(|has_more| has_more);
        }
    };
    let _ = tokio::time::timeout(EXCERPT_TIME, read).await;
    let bytes = &request_body.buffered;
    match head.header("content-encoding") {
        "" | "identity" => {}
        _ => return "(the body is compressed)".to_owned(),
    }
    let text = String::from_utf8_lossy(bytes.get(..MAX_EXCERPT_BYTES).unwrap_or(bytes));
    if has_more || bytes.len() > MAX_EXCERPT_BYTES {
        format!("{text}\n(more follows, and is not shown)")
    } else {
        text.into_owned()
    }
}
