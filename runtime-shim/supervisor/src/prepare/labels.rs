//! Works out what the broker needs to follow a policy's labels, and which rules on labels cannot be held.

use aee_broker::LabelSetup;
use aee_confine::{MountKind, MountStep};
use aee_files::{HeldLabels, NO_LISTENER, Unenforced, View};
use aee_plan::{Access, Effect, Labels, Plan};

use crate::options::Options;

/// Returns the labels that the sandbox starts with. `of_layer` are those that its layer has from earlier runs.
pub fn at_launch(options: &Options, of_layer: &Labels) -> HeldLabels {
    let declared = options.plan.labels();
    let held = Labels::from_iter(declared.intersection(of_layer).cloned());
    // Each request of a probe stands alone, so none may give a label.
    let settled = if options.probe.is_some() { declared } else { held.clone() };
    HeldLabels { held, settled, version: 0 }
}

pub fn setup(plan: &Plan, at_launch: HeldLabels, steps: &[MountStep]) -> LabelSetup {
    let caches = steps.iter().filter(|step| matches!(step.what, MountKind::Private { kept_at: Some(_), .. }));
    LabelSetup { declared: plan.labels(), caches: caches.map(|step| step.path.clone()).collect(), at_launch }
}

pub fn unenforced(plan: &Plan, view: &View, has_listener: bool) -> Vec<Unenforced> {
    let mut unenforced = Vec::new();
    for rule in plan.rules().iter().filter(|rule| rule.origin().label.is_some() && !has_listener) {
        let reason = format!("{NO_LISTENER}, so no file gives the label or carries it to a later run");
        unenforced.push(Unenforced { origin: rule.origin().clone(), reason });
    }
    // The sandbox reads a copy of these files, which was made at the launch.
    let copied =
        plan.files.rules.iter().filter(|rule| rule.presentation.is_some()).flat_map(|rule| &rule.paths);
    for path in copied.flat_map(|pattern| view.places.literal(pattern, Effect::Allow)) {
        let covering = view.rules.involving_labels(&path).into_iter();
        for rule in covering.filter(|rule| rule.text.access.contains(Access::READ) && path.exists()) {
            let spelt = view.places.spell(&path);
            let reason =
                format!("the sandbox gets a copy of {spelt}, to which no label applies; add: except {spelt}");
            unenforced.push(Unenforced { origin: rule.text.origin.clone(), reason });
        }
    }
    unenforced
}
