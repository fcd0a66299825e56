//! Turns a policy into what a container runtime or a cluster takes.

mod kubernetes;
mod mounts;
mod oci;
mod seccomp;
mod walk;

use std::path::PathBuf;

use aee_lang::{Places, Policy, Rule};
use aee_plan::Plan;
use clap::ValueEnum;

use crate::arguments::ExportArgs;
use crate::losses::{LossKind, Losses};
use aee_load::first_line;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    /// A config.json for runc or crun, over this host's files
    Oci,
    /// The seccomp profile alone, as Docker and Podman take it
    Seccomp,
    /// A ConfigMap, a NetworkPolicy and a Pod that runs the command under aee-shim
    Kubernetes,
    /// The seccomp profile that such a Pod needs on its node
    KubernetesSeccomp,
}

/// The losses, by the policy's lines.
struct LossRecorder<'a> {
    policy: &'a Policy,
    losses: Losses,
}

/// `sources` are the policy's files.
pub fn convert(
    args: &ExportArgs,
    (policy, sources): (&Policy, &[PathBuf]),
    plan: Plan,
    places: &Places,
) -> Result<(String, Losses), String> {
    let mut recorder = LossRecorder { policy, losses: Losses::default() };
    let command = if args.command.is_empty() { &["sh".to_owned()] } else { args.command.as_slice() };
    let text = match args.to {
        Target::Oci => format!("{:#}\n", oci::configuration(&plan, places, sources, command, &mut recorder)?),
        Target::Seccomp => {
            recorder.general(LossKind::PermitsMore, "a profile holds only the rules on system calls");
            format!("{:#}\n", seccomp::profile(plan.architecture, &mut recorder))
        }
        Target::Kubernetes => kubernetes::manifests(args, plan, command, &mut recorder)?,
        Target::KubernetesSeccomp => format!("{:#}\n", seccomp::shim_profile(policy, plan.architecture)),
    };
    Ok((text, recorder.losses))
}

impl LossRecorder<'_> {
    fn rule(&mut self, rule: &Rule, change: LossKind, why: &str) {
        self.losses.add(
            self.policy.location(&rule.origin),
            change,
            format!("{}: {why}", first_line(self.policy, rule)),
        );
    }

    fn general(&mut self, change: LossKind, message: &str) {
        let file = self.policy.sources.first().map(|root| root.name.clone());
        self.losses.add(file.unwrap_or_default(), change, message.to_owned());
    }
}
