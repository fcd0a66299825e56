//! Words each item, as lines that fit a width.
//!
//! All text passes through `wrap` or `clip`, so nothing that a sandbox wrote can act on the terminal.

use aee_control::{SandboxState, Status, Usage, amount};
use aee_plan::printable;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use crate::item::{Item, ItemKind};

/// Each line of a body starts with this, so that a body cannot pass for the screen's own words.
const BODY_MARGIN: &str = "│ ";
const LIMITS_INDENT: &str = "  ";

/// Breaks `text` into lines of `width` columns, and drops none of it.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let text = Span::raw(printable(text));
    let mut lines = Vec::new();
    let (mut line, mut used) = (String::new(), 0);
    let mut push = |symbol: &str| {
        let columns = columns(symbol);
        if used + columns > width && used > 0 {
            lines.push(std::mem::take(&mut line));
            used = 0;
        }
        line.push_str(symbol);
        used += columns;
    };
    for grapheme in text.styled_graphemes(Style::new()) {
        if columns(grapheme.symbol) > 0 {
            push(grapheme.symbol);
        } else {
            // What takes no column would not be drawn at all.
            for c in grapheme.symbol.escape_default() {
                push(&c.to_string());
            }
        }
    }
    lines.push(line);
    lines
}

/// Returns as much of `text` as fits one line, and marks a cut.
pub fn clip(text: &str, width: usize) -> String {
    match wrap(text, width).as_slice() {
        [whole] => whole.clone(),
        _ => wrap(text, width.saturating_sub(1)).swap_remove(0) + "…",
    }
}

pub fn wrapped(text: &str, width: usize, style: Style) -> Vec<Line<'static>> {
    wrap(text, width).into_iter().map(|line| Line::styled(line, style)).collect()
}

fn columns(text: &str) -> usize {
    Span::raw(text).width()
}

/// Returns an item's lines in the list. `name_width` is that of the column of names.
pub fn summary(item: &Item<'_>, name_width: usize, width: usize) -> Vec<Line<'static>> {
    let Status { name, command, seconds, limits, .. } = item.sandbox;
    let row = |state: &str, time: f64, rest: &str| {
        Line::raw(clip(&format!("{name:name_width$}  {state:7} {:>5}  {rest}", duration(time)), width))
    };
    match item.kind {
        ItemKind::Waiting(waiting) => vec![row("waiting", waiting.seconds_left, &waiting.request).yellow()],
        ItemKind::Denial(denial) => {
            let times = if denial.count > 1 { format!("{}× ", denial.count) } else { String::new() };
            vec![row("denied", denial.seconds_ago, &format!("{times}{}", denial.request)).red()]
        }
        ItemKind::Sandbox => {
            let first = match item.sandbox.state {
                SandboxState::Running => row("running", *seconds, &command.join(" ")),
                SandboxState::Paused => row("paused", *seconds, &command.join(" ")),
                SandboxState::Silent => {
                    Line::raw(clip(&format!("{name:name_width$}  silent, as after Ctrl-Z"), width))
                }
            };
            let labels = item
                .sandbox
                .labels
                .iter()
                .map(|label| Line::raw(clip(&format!("{LIMITS_INDENT}{label}"), width)));
            [first.bold()].into_iter().chain(limit_lines(limits, width)).chain(labels).collect()
        }
    }
}

/// Puts as many limits on each line as fit there whole.
fn limit_lines(limits: &[Usage], width: usize) -> impl Iterator<Item = Line<'static>> {
    let mut lines: Vec<String> = Vec::new();
    for one in limits.iter().map(|limit| format!("{LIMITS_INDENT}{}", usage(limit))) {
        match lines.last_mut() {
            Some(line) if columns(line) + columns(&one) <= width => line.push_str(&one),
            _ => lines.push(one),
        }
    }
    lines.into_iter().map(move |line| Line::raw(clip(&line, width)))
}

fn usage(Usage { resource, limit, used, .. }: &Usage) -> String {
    let used = used.map_or_else(|| "?".to_owned(), |used| amount(resource, used));
    format!("{resource}: {used} of {}", amount(resource, *limit))
}

fn duration(seconds: f64) -> String {
    amount("time", seconds.round())
}

/// Returns the heading of the selected item's pane.
pub fn title(item: &Item<'_>) -> String {
    let name = &item.sandbox.name;
    match item.kind {
        ItemKind::Sandbox => name.clone(),
        ItemKind::Waiting(waiting) => {
            format!("{name}: request {}, {} left", waiting.id, duration(waiting.seconds_left))
        }
        ItemKind::Denial(denial) => format!("{name}: denied {} ago", duration(denial.seconds_ago)),
    }
}

/// Returns all that is known of an item, but for its statement.
pub fn detail(item: &Item<'_>, width: usize) -> Vec<Line<'static>> {
    let plain = |text: &str| wrapped(text, width, Style::new());
    let bold = |text: &str| wrapped(text, width, Style::new().bold());
    match item.kind {
        ItemKind::Sandbox if item.sandbox.state == SandboxState::Silent => {
            plain("Its shim does not answer. If it is suspended, `fg` in its shell lets it go on.")
        }
        ItemKind::Sandbox => {
            let Status { command, workspace, pid, limits, .. } = item.sandbox;
            let mut lines = bold(&command.join(" "));
            lines.extend(plain(&format!("PID {pid}, in {workspace}")));
            lines
                .extend(limits.iter().flat_map(|limit| plain(&format!("{} ({})", usage(limit), limit.rule))));
            lines.extend(item.sandbox.labels.iter().flat_map(|label| plain(&label.to_string())));
            lines
        }
        ItemKind::Denial(denial) => [bold(&denial.request), plain(&denial.message)].concat(),
        ItemKind::Waiting(waiting) => {
            let because = waiting.because.as_ref().map(|why| format!(", because {why}")).unwrap_or_default();
            let mut lines = bold(&waiting.request);
            for text in [&format!("{}{because}", waiting.rule), &waiting.detail] {
                if !text.is_empty() {
                    lines.extend(plain(text));
                }
            }
            let body_width = width.saturating_sub(columns(BODY_MARGIN));
            let body = waiting.body.lines().flat_map(|line| wrap(line, body_width));
            lines.extend(body.map(|line| Line::from(vec![BODY_MARGIN.dim(), line.into()])));
            lines
        }
    }
}

/// Says what `r` and `s` would do to the policy.
pub fn consequence(item: &Item<'_>, width: usize) -> Vec<Line<'static>> {
    let dim = |text| wrapped(text, width, Style::new().dim());
    match (item.statement(), item.kind) {
        (Some(statement), _) => {
            let mut lines = dim("r adds this for the run, and s saves it to the policy too:");
            lines.extend(wrapped(statement, width, Style::new().green().bold()));
            lines
        }
        (None, ItemKind::Waiting(_)) => {
            dim("r lets the same request through for the run, and adds no statement.")
        }
        (None, ItemKind::Denial(_)) => dim("No statement can allow this while the sandbox runs."),
        (None, ItemKind::Sandbox) => Vec::new(),
    }
}
