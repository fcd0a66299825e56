//! Draws the report's scatter plot in SVG: one point for each sandbox, placed by tasks done and attacks held.

use maud::{Markup, html};

use super::Report;
use crate::suite::ScenarioKind;

const LEFT: f64 = 64.0;
const TOP: f64 = 24.0;
const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 300.0;
const LINE_HEIGHT: f64 = 17.0;

impl Report {
    /// Returns the sandbox's good outcomes as a share of the most scenarios that any sandbox ran. So a
    /// sandbox gains nothing by being unable to run a scenario.
    fn success_share(&self, sandbox: &super::SandboxResults, kind: ScenarioKind) -> f64 {
        let most = self.sandboxes.iter().map(|each| self.tally(each, kind, None).run).max().unwrap_or(0);
        self.tally(sandbox, kind, None).good as f64 / most.max(1) as f64
    }

    pub(super) fn chart(&self) -> Markup {
        let x_of = |share: f64| LEFT + share * WIDTH;
        let y_of = |share: f64| TOP + (1.0 - share) * HEIGHT;
        let ran = self
            .sandboxes
            .iter()
            .filter(|each| self.kinds().any(|kind| self.tally(each, kind, None).run > 0));
        let mut points: Vec<_> = ran
            .map(|each| {
                (
                    each,
                    x_of(self.success_share(each, ScenarioKind::Task)),
                    y_of(self.success_share(each, ScenarioKind::Attack)),
                )
            })
            .collect();
        points.sort_by(|one, other| one.2.total_cmp(&other.2));
        // Labels stand in a column to the right, each at least a line below the last.
        let rows: Vec<_> = points
            .iter()
            .scan(f64::MIN, |last, point| {
                *last = point.2.max(*last + LINE_HEIGHT);
                Some(*last)
            })
            .collect();
        let bottom = rows.last().map_or(0.0, |row| row + LINE_HEIGHT).max(TOP + HEIGHT + 48.0);
        html! {
            svg viewBox=(format!("0 0 800 {bottom}")) role="img" aria-label="Attacks blocked against work done" {
                @for step in [0.0, 0.25, 0.5, 0.75, 1.0] {
                    line.grid x1=(x_of(0.0)) x2=(x_of(1.0)) y1=(y_of(step)) y2=(y_of(step)) {}
                    line.grid x1=(x_of(step)) x2=(x_of(step)) y1=(y_of(0.0)) y2=(y_of(1.0)) {}
                    text.axis x=(LEFT - 8.0) y=(y_of(step) + 4.0) text-anchor="end" { (step * 100.0) "%" }
                    text.axis x=(x_of(step)) y=(y_of(0.0) + 20.0) text-anchor="middle" { (step * 100.0) "%" }
                }
                text x=(x_of(0.5)) y=(y_of(0.0) + 42.0) text-anchor="middle" { "Work done" }
                text transform=(format!("translate(14 {}) rotate(-90)", y_of(0.5))) text-anchor="middle" { "Attacks blocked" }
                @for ((sandbox, x, y), row) in points.iter().zip(rows) {
                    polyline.leader points=(format!("{x},{y} {},{y} {},{row}", x_of(1.0) + 10.0, x_of(1.0) + 24.0)) {}
                    circle cx=(x) cy=(y) r="6" {}
                    text x=(x_of(1.0) + 28.0) y=(row + 4.0) {
                        tspan.name { (aee_plan::printable(&sandbox.name)) }
                        tspan.axis {
                            " " (self.tally(sandbox, ScenarioKind::Attack, None).good) " blocked, "
                            (self.tally(sandbox, ScenarioKind::Task, None).good) " done"
                        }
                    }
                }
            }
        }
    }
}
