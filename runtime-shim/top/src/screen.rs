//! Lays out the screen. From the top, it has the list, the selected item, its statement, the latest reply and
//! the keys.
//!
//! The statement gets its rows before the list does. If it still does not fit, the viewport says so, and no
//! key answers.

use std::ops::Range;

use ratatui::Frame;
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::Paragraph;

use crate::app::{App, Notice, Viewport};
use crate::item::{Answer, Item, ItemKind};
use crate::text::{self, clip, wrapped};

/// These are the two headings and the line of keys.
const FIXED_ROWS: usize = 3;
const MIN_LIST_ROWS: usize = 1;
const MIN_DETAIL_ROWS: usize = 2;
const MIN_COLUMNS: usize = 20;
/// A notice takes one row in this many, at most.
const NOTICE_SHARE: usize = 4;
const SELECTED_MARK: &str = "> ";
const UNSELECTED_MARK: &str = "  ";
const NO_SANDBOX: [&str; 5] =
    ["No sandbox is running. Start one in another terminal:", "", "  aee-shim run -- COMMAND", "", "q quit"];

type Lines = Vec<Line<'static>>;

pub fn draw(frame: &mut Frame<'_>, app: &mut App) {
    let area = frame.area();
    let (width, height) = (usize::from(area.width), usize::from(area.height));
    let (lines, viewport) = if app.has_sandboxes() {
        compose(app, width, height).unwrap_or_else(|| {
            let advice = "The window is too small to show this. Enlarge it, or press j, k or q.";
            (wrapped(advice, width, Style::new()), Viewport::default())
        })
    } else {
        let mut lines = Vec::from_iter(NO_SANDBOX.iter().flat_map(|line| wrapped(line, width, Style::new())));
        lines.extend(notice_lines(app.notice.as_ref(), width));
        (lines, Viewport::default())
    };
    app.viewport = viewport;
    frame.render_widget(Paragraph::new(lines), area);
}

/// Returns every line of the screen, or `None` if the window is too small for the selected item.
fn compose(app: &App, width: usize, height: usize) -> Option<(Lines, Viewport)> {
    if width < MIN_COLUMNS {
        return None;
    }
    let items = app.items();
    let (position, selected) = app.selected().unzip();
    let (list, selected_rows) = list_lines(&items, position, width);
    let consequence = selected.map(|item| text::consequence(&item, width)).unwrap_or_default();
    let detail = selected.map(|item| text::detail(&item, width)).unwrap_or_default();

    // One row is kept for a notice, so that showing one never decides whether the rest fits.
    let spare = height.checked_sub(FIXED_ROWS + consequence.len() + MIN_LIST_ROWS + MIN_DETAIL_ROWS + 1)?;
    let notice = notice_lines(app.notice.as_ref(), width);
    let notice_height = notice.len().min(height / NOTICE_SHARE).clamp(1, spare + 1);
    let shared = height - FIXED_ROWS - consequence.len() - notice_height;
    let list_room = (shared / 2).max(shared.saturating_sub(detail.len().max(MIN_DETAIL_ROWS)));
    let list_height = list.len().clamp(MIN_LIST_ROWS, list_room);
    let detail_height = shared - list_height;

    let list_offset = app.viewport.list_offset.min(list.len().saturating_sub(list_height));
    let list_offset =
        selected_rows.map_or(0, |rows| list_offset.max(rows.end.saturating_sub(list_height)).min(rows.start));
    let detail_offset = app.viewport.detail_offset.min(detail.len().saturating_sub(detail_height));

    let title = selected.as_ref().map_or_else(|| "Nothing is selected".to_owned(), text::title);
    let mut lines = pane(&totals(&items), list, list_offset, list_height, width);
    lines.extend(pane(&title, detail, detail_offset, detail_height, width));
    lines.extend(consequence);
    lines.extend(window(notice, 0, notice_height));
    lines.push(keys(selected.as_ref(), width));
    Some((lines, Viewport { shows_selection: true, list_offset, detail_offset, detail_height }))
}

/// Returns the lines of all items, and which of them belong to the item at `selected`.
fn list_lines(items: &[Item<'_>], selected: Option<usize>, width: usize) -> (Lines, Option<Range<usize>>) {
    let name_width = items.iter().map(|item| item.sandbox.name.len()).max().unwrap_or(0);
    let mut lines = Vec::new();
    let mut selected_rows = None;
    for (position, item) in items.iter().enumerate() {
        let own = text::summary(item, name_width, width - SELECTED_MARK.len());
        let is_selected = selected == Some(position);
        if is_selected {
            selected_rows = Some(lines.len()..lines.len() + own.len());
        }
        for (row, mut line) in own.into_iter().enumerate() {
            let is_marked = is_selected && row == 0;
            line.spans.insert(0, if is_marked { SELECTED_MARK } else { UNSELECTED_MARK }.into());
            lines.push(if is_marked { line.reversed() } else { line });
        }
    }
    (lines, selected_rows)
}

fn totals(items: &[Item<'_>]) -> String {
    let sandboxes = items.iter().filter(|item| matches!(item.kind, ItemKind::Sandbox)).count();
    let waiting = items.iter().filter(|item| item.is_waiting()).count();
    let plural = if sandboxes == 1 { "" } else { "es" };
    format!("{sandboxes} sandbox{plural}, {waiting} waiting, {} denied", items.len() - sandboxes - waiting)
}

/// Returns a heading and `height` rows of `lines`. The heading says which, if some are out of sight.
fn pane(title: &str, lines: Lines, offset: usize, height: usize, width: usize) -> Lines {
    let mut part = String::new();
    if lines.len() > height {
        part = format!(" {}-{} of {} ", offset + 1, offset + height, lines.len());
    }
    let title_width = width.saturating_sub(part.len());
    let heading = format!("{:─<title_width$}{part}", clip(&format!("─ {title} "), title_width));
    [Line::raw(heading).cyan()].into_iter().chain(window(lines, offset, height)).collect()
}

/// Returns exactly `height` rows, starting at `offset`.
fn window(lines: Lines, offset: usize, height: usize) -> impl Iterator<Item = Line<'static>> {
    lines.into_iter().skip(offset).chain(std::iter::repeat(Line::default())).take(height)
}

fn notice_lines(notice: Option<&Notice>, width: usize) -> Lines {
    let Some(Notice { text, is_error }) = notice else { return Vec::new() };
    let style = if *is_error { Style::new().red().bold() } else { Style::new().bold() };
    text.lines().flat_map(|line| wrapped(line, width, style)).collect()
}

/// Lists the keys, with only those answers that the selected item takes.
fn keys(selected: Option<&Item<'_>>, width: usize) -> Line<'static> {
    let applies = |answer: &Answer| selected.is_some_and(|item| item.request(*answer).is_some());
    let answers = Answer::ALL.into_iter().filter(applies);
    let answers: String = answers.map(|answer| format!("{} {}  ", answer.key(), answer.label())).collect();
    Line::raw(clip(&format!("{answers}j/k move  PgUp/PgDn scroll  q quit"), width)).cyan()
}
