//! Exports a policy as Kubernetes manifests: a NetworkPolicy, a workload and a ConfigMap with the plan.
//!
//! The cluster enforces the resource limits and a coarse network policy. `aee-shim` runs inside the pod, and
//! enforces the whole policy.

mod lockfiles;
mod network;
mod pod;
mod yaml;

use std::path::Path;

use aee_lang::{Effect, FileAction, Host, Kind, Limit, Places, Rule};
use aee_plan::{Plan, Resource};
use serde_json::{Value, json};

use self::lockfiles::Lockfile;
use self::network::{destinations, egress, is_name};
use self::pod::{Pod, gpu_count};
use super::{ExportError, LossRecorder, names_a_program};
use crate::arguments::{ExportArgs, PodIsolation, Workload};
use crate::losses::LossKind::{NotCarried, PermitsMore};

const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;
/// Plain `kubectl apply` copies an object into an annotation, which can be no larger than this.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// The usual names of gVisor's RuntimeClass have one of these in them.
const GVISOR_NAMES: [&str; 2] = ["gvisor", "runsc"];

/// Returns what a policy's anchors stand for in the pod.
pub fn pod_places() -> Places {
    Places {
        workspace: pod::WORKSPACE.to_owned(),
        home: pod::HOME.to_owned(),
        repository: vec![format!("{}/.git", pod::WORKSPACE)],
        variables: Default::default(),
        programs: None,
    }
}

/// Returns the manifests as one stream of YAML documents.
pub fn manifests(
    args: &ExportArgs,
    plan: Plan,
    command: &[String],
    recorder: &mut LossRecorder<'_>,
) -> Result<String, ExportError> {
    if args.runtime_class.as_ref().is_some_and(|class| GVISOR_NAMES.iter().any(|name| class.contains(name))) {
        return Err(ExportError::Gvisor);
    }
    let (name, policy) = (&args.name, recorder.policy);
    for rule in &policy.rules {
        note_losses(rule, name, recorder);
    }
    note_needs(args, recorder);
    let lockfiles = match args.claim {
        Some(_) => Vec::new(),
        None => {
            let workspace = args.common.workspace.as_deref().unwrap_or(Path::new("."));
            lockfiles::gather(&plan, workspace, &mut recorder.losses)
        }
    };

    let labels = json!({ "app.kubernetes.io/name": name });
    let metadata = json!({ "name": name, "labels": labels });
    let object = |version: &str, kind: &str, spec: Value| json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec });
    let network = json!({ "podSelector": { "matchLabels": labels }, "policyTypes": ["Ingress", "Egress"], "egress": egress(policy) });
    let places = lockfiles.iter().map(|file| (file.key.as_str(), file.path.as_str())).collect();
    let config_map = config_map(&metadata, plan.clone(), &lockfiles, recorder)?;
    let mut checksum = flate2::Crc::new();
    checksum.update(config_map.to_string().as_bytes());
    let spec = Pod { args, policy, plan: &plan, command, lockfiles: places, checksum: checksum.sum() }.spec();
    let annotations = json!({ "kubectl.kubernetes.io/default-container": pod::AGENT_CONTAINER });
    let template = json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec });
    let workload = match args.kind {
        Workload::Pod => {
            let metadata = json!({ "name": name, "labels": labels, "annotations": annotations });
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })
        }
        // An agent's work is not safe to repeat, so a failure is not retried.
        Workload::Job => object("batch/v1", "Job", json!({ "backoffLimit": 0, "template": template })),
        Workload::Sandbox => object("agents.x-k8s.io/v1beta1", "Sandbox", json!({ "podTemplate": template })),
    };
    let objects = [object("networking.k8s.io/v1", "NetworkPolicy", network), workload, config_map];
    Ok(objects.iter().map(yaml::document).collect::<Result<_, _>>()?)
}

/// Returns the ConfigMap, with the plan as the pod's shim needs it.
fn config_map(
    metadata: &Value,
    mut plan: Plan,
    lockfiles: &[Lockfile],
    recorder: &mut LossRecorder<'_>,
) -> Result<Value, ExportError> {
    // The pod has no cgroup to delegate to the shim, and it numbers the GPUs that it is given afresh.
    plan.limits.retain(|limit| limit.parts().0.resource != Resource::Cpu);
    plan.gpu.retain(|rule| rule.effect == aee_plan::Effect::Allow && gpu_count(recorder.policy) > 0);
    for rule in &mut plan.gpu {
        rule.devices = vec![aee_plan::Gpu::All];
        rule.except = Vec::new();
    }
    let plan = serde_json::to_string(&plan)?;
    if plan.len() > MAX_CONFIG_MAP_BYTES {
        return Err(ExportError::PlanTooLarge);
    }
    if plan.len() + lockfiles.iter().map(|file| file.packed.len()).sum::<usize>() > MAX_CONFIG_MAP_BYTES {
        return Err(ExportError::LockfilesTooLarge);
    }
    let packed: Value = lockfiles.iter().map(|file| (file.key.as_str(), file.packed.as_str())).collect();
    let object = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        "data": { "plan.json": plan },
        "binaryData": packed,
    });
    if object.to_string().len() > MAX_ANNOTATION_BYTES {
        recorder
            .general(NotCarried, "the ConfigMap is too large for plain `kubectl apply`; add --server-side");
    }
    Ok(object)
}

/// Records what the pod needs that the manifests do not bring.
fn note_needs(args: &ExportArgs, recorder: &mut LossRecorder<'_>) {
    if args.isolation == PodIsolation::Namespaces {
        let profile = format!("seccomp/aee/{}.json in the kubelet's directory", args.name);
        recorder.general(
            NotCarried,
            &format!("the node needs the profile of `--to kubernetes-seccomp`, as {profile}"),
        );
    }
    let workspace = match &args.claim {
        Some(claim) => {
            format!("the workspace is the claim {claim}, which must have any file that `locked` names")
        }
        None => "the workspace starts with only the files that `locked` names".to_owned(),
    };
    let image = &args.image;
    recorder.general(
        NotCarried,
        &format!("paths are those of the image, {image}, which must have aee-shim, sh and gzip; {workspace}"),
    );
}

/// Records how `rule` means something else in a pod, if it does.
fn note_losses(rule: &Rule, name: &str, recorder: &mut LossRecorder<'_>) {
    let (change, why) = match &rule.kind {
        Kind::Gpu(_) => (
            NotCarried,
            format!("the cluster chooses the devices, and the pod asks for {}", gpu_count(recorder.policy)),
        ),
        Kind::Commands(_) if rule.asks => {
            (NotCarried, "the command is denied unless someone runs `aee-shim approve` in the pod".to_owned())
        }
        _ if rule.effect == Effect::Deny => return,
        _ if destinations(rule).iter().any(|(_, end, _)| is_name(end)) => (
            PermitsMore,
            "a NetworkPolicy knows no names, so it opens that port and DNS to any address; the shim enforces the rule"
                .to_owned(),
        ),
        _ if destinations(rule).iter().any(|(_, end, _)| end.host == Host::Localhost) => {
            (NotCarried, "localhost is now the pod's".to_owned())
        }
        Kind::Signing(_) => (NotCarried, "the key or its agent must be in the pod".to_owned()),
        Kind::Listen(_) => {
            (NotCarried, "the port is on the pod's loopback, for `kubectl port-forward`".to_owned())
        }
        Kind::Secret(secret) => {
            let keys = Vec::from_iter(secret.source_variables().map(String::as_str)).join(" or ");
            let what =
                if secret.logins().next().is_some() { "its value and your login" } else { "its value" };
            match keys.is_empty() {
                true => (NotCarried, "the file or the command must be in the pod".to_owned()),
                false => (NotCarried, format!("{what}; give the Secret {name} the key {keys}")),
            }
        }
        _ if rule.presentation.is_some() => {
            (NotCarried, "your own files are left out; the shim applies the rule to the pod's".to_owned())
        }
        _ if names_a_program(rule) => (NotCarried, "a program must be on the image's PATH".to_owned()),
        Kind::Files { actions, .. } if actions.contains(&FileAction::Socket) => {
            (NotCarried, "the socket must be in the pod".to_owned())
        }
        Kind::Directories { kept: true, .. } => (NotCarried, "it lasts only as long as the pod".to_owned()),
        Kind::Stdio(..) => (
            NotCarried,
            "the pod runs `aee-shim run`; change that to `mcp --server NAME` for a server".to_owned(),
        ),
        Kind::Limit(Limit::Processes(_)) => {
            (NotCarried, "a pod has no such limit of its own, so only the shim enforces it".to_owned())
        }
        _ => return,
    };
    recorder.rule(rule, change, &why);
}
