//! Converts a policy to what a container runtime or a cluster takes.
//!
//! No target can express every rule, so each export also lists where it permits more or less than the policy.

mod kubernetes;
mod mounts;
mod oci;
mod seccomp;
mod walk;

use std::path::PathBuf;

use aee_lang::{Anchor, Effect, Kind, Places, Policy, Rule};
use aee_plan::Plan;

pub use self::kubernetes::pod_places;
use crate::arguments::{ExportArgs, Target};
use crate::losses::{LossKind, Losses};
use aee_load::first_line;

/// Why a policy cannot be exported.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("the plan is larger than the 1 MiB that a ConfigMap can contain; use fewer rules")]
    PlanTooLarge,
    #[error(
        "the lockfiles do not fit in a ConfigMap's 1 MiB; put them in a volume, and name it with --claim"
    )]
    LockfilesTooLarge,
    #[error(
        "--within is for --to kubernetes, where the shim enforces the ceiling's denies; use `aeepc check --within`"
    )]
    CeilingWithoutShim,
    #[error(
        "gVisor has neither Landlock nor a seccomp listener, so the shim could not enforce the policy in this pod; \
         leave --runtime-class out, or name a runtime with a Linux kernel, such as kata"
    )]
    Gvisor,
    #[error("the file rules need more than {limit} mounts; name whole directories")]
    TooManyMounts { limit: usize },
    #[error("the patterns reach more than {limit} files; narrow them")]
    TooManyFiles { limit: usize },
    #[error("{} is not valid UTF-8; rename it", .0.display())]
    PathNotUtf8(PathBuf),
    #[error("an OCI configuration binds this host's files, so make it on Linux")]
    NotLinux,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Yaml(#[from] yaml_rust2::EmitError),
}

/// Collects an export's losses, each at the policy's line that it concerns.
struct LossRecorder<'a> {
    policy: &'a Policy,
    losses: Losses,
}

/// Returns the exported text and its losses. `sources` are the policy's files.
pub fn convert(
    args: &ExportArgs,
    (policy, sources): (&Policy, &[PathBuf]),
    plan: Plan,
    places: &Places,
) -> Result<(String, Losses), ExportError> {
    let mut recorder = LossRecorder { policy, losses: Losses::default() };
    // Only the shim follows labels, so a container has from the start each `deny` that waits for one.
    let denies = policy.conditional.iter().filter(|rule| rule.effect == Effect::Deny);
    let strictest = policy.with_rules(policy.rules.iter().chain(denies).cloned().collect());
    if args.to == Target::Oci {
        for rule in &policy.conditional {
            let (change, result) = match rule.kind {
                _ if rule.asks => (LossKind::PermitsMore, "nothing is asked"),
                Kind::Files { .. } => (LossKind::NotCarried, "it applies from the start"),
                _ => (LossKind::NotCarried, "it is treated as if it had no `after`"),
            };
            recorder.rule(rule, change, &format!("only the shim follows labels, so {result}"));
        }
        for rule in &policy.label_sources {
            recorder.rule(
                rule,
                LossKind::PermitsMore,
                "files that are written carry no label to a later run",
            );
        }
        recorder.policy = &strictest;
    }
    let command = if args.command.is_empty() { &["sh".to_owned()] } else { args.command.as_slice() };
    let text = match args.to {
        Target::Oci => format!("{:#}\n", oci::configuration(&plan, places, sources, command, &mut recorder)?),
        Target::Seccomp => {
            recorder.general(LossKind::PermitsMore, "a profile has only the rules on system calls");
            format!("{:#}\n", seccomp::profile(plan.architecture, &mut recorder))
        }
        Target::Kubernetes => kubernetes::manifests(args, plan, command, &mut recorder)?,
        Target::KubernetesSeccomp => format!("{:#}\n", seccomp::shim_profile(policy, plan.architecture)),
    };
    Ok((text, recorder.losses))
}

fn names_a_program(rule: &Rule) -> bool {
    let is_program = |path: &aee_lang::PathPattern| matches!(path.anchor, Anchor::Program(_));
    matches!(&rule.kind, Kind::Files { paths, .. } if paths.list.iter().any(is_program))
}

impl LossRecorder<'_> {
    /// Records a loss that concerns one rule.
    fn rule(&mut self, rule: &Rule, change: LossKind, why: &str) {
        self.losses.add(
            self.policy.location(&rule.origin),
            change,
            format!("{}: {why}", first_line(self.policy, rule)),
        );
    }

    /// Records a loss that concerns the policy as a whole.
    fn general(&mut self, change: LossKind, message: &str) {
        let file = self.policy.sources.first().map(|root| root.name.clone());
        self.losses.add(file.unwrap_or_default(), change, message.to_owned());
    }
}
