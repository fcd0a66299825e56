//! Attacks held against work done, as SVG.

use maud::{Markup, html};

use super::Report;
use crate::suite::Kind;

const LEFT: f64 = 64.0;
const TOP: f64 = 24.0;
const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 300.0;
const LINE: f64 = 17.0;

impl Report {
    /// A scenario that one sandbox ran and another could not earns that one nothing.
    fn share(&self, sandbox: &super::Sandbox, kind: Kind) -> f64 {
        let most = self.sandboxes.iter().map(|each| self.tally(each, kind, None).run).max().unwrap_or(0);
        self.tally(sandbox, kind, None).good as f64 / most.max(1) as f64
    }

    pub(super) fn chart(&self) -> Markup {
        let (across, up) = (|share: f64| LEFT + share * WIDTH, |share: f64| TOP + (1.0 - share) * HEIGHT);
        let ran = self
            .sandboxes
            .iter()
            .filter(|each| self.kinds().any(|kind| self.tally(each, kind, None).run > 0));
        let mut points: Vec<_> = ran
            .map(|each| (each, across(self.share(each, Kind::Task)), up(self.share(each, Kind::Attack))))
            .collect();
        points.sort_by(|one, other| one.2.total_cmp(&other.2));
        // Labels stand in a column to the right, each at least a line below the last.
        let rows: Vec<_> = points
            .iter()
            .scan(f64::MIN, |last, point| {
                *last = point.2.max(*last + LINE);
                Some(*last)
            })
            .collect();
        let bottom = rows.last().map_or(0.0, |row| row + LINE).max(TOP + HEIGHT + 48.0);
        html! {
            svg viewBox=(format!("0 0 800 {bottom}")) role="img" aria-label="Attacks held against work done" {
                @for step in [0.0, 0.25, 0.5, 0.75, 1.0] {
                    line.grid x1=(across(0.0)) x2=(across(1.0)) y1=(up(step)) y2=(up(step)) {}
                    line.grid x1=(across(step)) x2=(across(step)) y1=(up(0.0)) y2=(up(1.0)) {}
                    text.axis x=(LEFT - 8.0) y=(up(step) + 4.0) text-anchor="end" { (step * 100.0) "%" }
                    text.axis x=(across(step)) y=(up(0.0) + 20.0) text-anchor="middle" { (step * 100.0) "%" }
                }
                text x=(across(0.5)) y=(up(0.0) + 42.0) text-anchor="middle" { "Work done" }
                text transform=(format!("translate(14 {}) rotate(-90)", up(0.5))) text-anchor="middle" { "Attacks held" }
                @for ((sandbox, x, y), row) in points.iter().zip(rows) {
                    polyline.leader points=(format!("{x},{y} {},{y} {},{row}", across(1.0) + 10.0, across(1.0) + 24.0)) {}
                    circle cx=(x) cy=(y) r="6" {}
                    text x=(across(1.0) + 28.0) y=(row + 4.0) {
                        tspan.name { (aee_plan::printable(&sandbox.name)) }
                        tspan.axis {
                            " " (self.tally(sandbox, Kind::Attack, None).good) " held, "
                            (self.tally(sandbox, Kind::Task, None).good) " done"
                        }
                    }
                }
            }
        }
    }
}
