//! Draws when each kind of event happened, as one strip of bars for each.

use maud::{Markup, html};

use crate::run::Run;
use crate::timeline::{Moment, MomentKind};
use crate::words::duration;

const BARS: usize = 80;
/// A bar's width with its gap, and the strip's height, in the units of the drawing.
const STEP: usize = 10;
const HEIGHT: u64 = 20;
const MIN_BAR_HEIGHT: u64 = 6;

/// Each strip's label, its colour's class, and what it counts.
const STRIPS: [(&str, &str, &[MomentKind]); 5] = [
    ("Model", "model", &[MomentKind::Model]),
    (
        "Programs",
        "plain",
        &[MomentKind::Exec, MomentKind::Shell, MomentKind::TopProgram, MomentKind::Program],
    ),
    ("Files", "good", &[MomentKind::File]),
    ("Network", "info", &[MomentKind::Request, MomentKind::Connection, MomentKind::Push]),
    ("Denials", "bad", &[MomentKind::Denial, MomentKind::RepeatedDenial]),
];

pub fn chart(moments: &[Moment], run: &Run) -> Markup {
    let length = run.last_time.saturating_sub(run.first_time);
    html! {
        div.chart {
            @for (label, tone, kinds) in STRIPS {
                @let counts = count_by_bar(moments, kinds, run.first_time, length);
                @let most = counts.iter().copied().max().unwrap_or(0);
                span.label { (label) }
                svg.(tone) viewBox=(format!("0 0 {} {HEIGHT}", BARS * STEP)) preserveAspectRatio="none" aria-hidden="true" {
                    @for (bar, count) in counts.into_iter().enumerate().filter(|(_, count)| *count > 0) {
                        @let height = MIN_BAR_HEIGHT + (HEIGHT - MIN_BAR_HEIGHT) * count / most;
                        rect x=(bar * STEP + 1) y=(HEIGHT - height) width=(STEP - 2) height=(height) {}
                    }
                }
            }
            span.axis { span { "start" } span { (duration(length)) } }
        }
    }
}

fn count_by_bar(moments: &[Moment], kinds: &[MomentKind], start: u64, length: u64) -> [u64; BARS] {
    let mut counts = [0; BARS];
    for moment in moments.iter().filter(|moment| kinds.contains(&moment.kind)) {
        let bar = u128::from(moment.time.saturating_sub(start)) * BARS as u128 / (u128::from(length) + 1);
        if let Some(count) = counts.get_mut(bar as usize) {
            *count += 1;
        }
    }
    counts
}
