//! Describes the pod: the command under the shim, and the helpers that prepare its volumes and print its log.
//!
//! Without namespaces the pod meets the `restricted` Pod Security Standard, and needs nothing on its node.

use std::collections::{BTreeMap, BTreeSet};

use aee_lang::{Effect, Gpu, Kind, Policy};
use aee_plan::{Architecture, Plan, Resource};
use serde_json::{Value, json};

use crate::arguments::{ExportArgs, PodIsolation};

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/agent";
pub const AGENT_CONTAINER: &str = "agent";
/// The ConfigMap is mounted here.
const CONFIGURATION: &str = "/etc/aee";
const LOG_DIRECTORY: &str = "/var/log/aee";
/// The user and group that the pod runs as.
const POD_USER_ID: u32 = 10_000;

/// Each volume's name and mount path.
const VOLUMES: [(&str, &str); 5] = [
    ("workspace", WORKSPACE),
    ("home", HOME),
    ("tmp", "/tmp"),
    ("plan", CONFIGURATION),
    ("audit", LOG_DIRECTORY),
];

/// A volume's top belongs to root, and the shim keeps no state in another user's home. So the agent's home is
/// this directory of the volume, which the pod's user makes.
const HOME_SUB_PATH: &str = "agent";

/// Makes the directory that its first argument names. The others are pairs of a compressed file and its place,
/// and a file that the workspace already has is kept.
const PREPARE_SCRIPT: &str = r#"mkdir -p -m 700 "$1"; shift; while [ $# -gt 0 ]; do [ -e "$2" ] || [ -L "$2" ] || { mkdir -p "${2%/*}"; gzip -dc "$1" > "$2"; }; shift 2; done"#;
/// Prints a log as it grows, and the rest of it when the pod ends.
const FOLLOW_SCRIPT: &str = r#"trap 'cat <&3; exit' TERM; umask 077; : >> "$1"; exec 3< "$1"; while cat <&3; do sleep 1 & wait; done"#;

/// What a pod is made from.
pub struct Pod<'a> {
    pub args: &'a ExportArgs,
    pub policy: &'a Policy,
    pub plan: &'a Plan,
    pub command: &'a [String],
    /// Each lockfile's key in the ConfigMap, and its path from the workspace.
    pub lockfiles: Vec<(&'a str, &'a str)>,
    /// The ConfigMap's checksum goes in a field that Kubernetes will not change. So applying another policy to a
    /// running pod fails, where it would otherwise seem to succeed.
    pub checksum: u32,
}

impl Pod<'_> {
    /// Returns the pod's `spec`.
    pub fn spec(&self) -> Value {
        let volume = |(name, _): (&str, &str)| match (name, &self.args.claim) {
            ("plan", _) => json!({ "name": name, "configMap": { "name": self.args.name } }),
            ("workspace", Some(claim)) => {
                json!({ "name": name, "persistentVolumeClaim": { "claimName": claim } })
            }
            _ => json!({ "name": name, "emptyDir": {} }),
        };
        let deadline_seconds =
            self.plan.limit(Resource::Time).map(|(milliseconds, _)| milliseconds.amount.div_ceil(1000));
        let architecture = if self.plan.architecture == Architecture::X86_64 { "amd64" } else { "arm64" };
        let (host_users, seccomp) = match self.args.isolation {
            PodIsolation::Landlock => (None, json!({ "type": "RuntimeDefault" })),
            PodIsolation::Namespaces => {
                let profile = format!("aee/{}.json", self.args.name);
                (Some(false), json!({ "type": "Localhost", "localhostProfile": profile }))
            }
        };
        let helpers = [self.preparing_container(), self.log_container()];
        without_nulls([
            ("restartPolicy", json!("Never")),
            ("automountServiceAccountToken", json!(false)),
            ("enableServiceLinks", json!(false)),
            ("hostUsers", json!(host_users)),
            ("runtimeClassName", json!(self.args.runtime_class)),
            ("activeDeadlineSeconds", json!(deadline_seconds)),
            ("nodeSelector", json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture })),
            (
                "securityContext",
                json!({
                    "runAsNonRoot": true,
                    "runAsUser": POD_USER_ID,
                    "runAsGroup": POD_USER_ID,
                    "fsGroup": POD_USER_ID,
                    "seccompProfile": seccomp,
                }),
            ),
            ("initContainers", json!(helpers)),
            ("containers", json!([self.agent_container()])),
            ("volumes", VOLUMES.into_iter().map(volume).collect()),
        ])
    }

    /// Returns the container that runs the command under the shim.
    fn agent_container(&self) -> Value {
        let amount = |resource| self.plan.limit(resource).map(|(quota, _)| quota.amount);
        let gpus = Some(gpu_count(self.policy)).filter(|count| *count > 0);
        let limits = without_nulls([
            ("memory", json!(amount(Resource::Memory).map(quantity))),
            ("cpu", json!(amount(Resource::Cpu).map(|thousandths| format!("{thousandths}m")))),
            ("nvidia.com/gpu", json!(gpus.map(|count| count.to_string()))),
        ]);
        let env = [("HOME", HOME.to_owned()), ("AEE_EXPORT_CHECKSUM", self.checksum.to_string())]
            .into_iter()
            .map(|(name, value)| json!({ "name": name, "value": value }))
            .chain(secret_variables(self.policy, &self.args.name));
        let (isolation, proc_mount) = match self.args.isolation {
            PodIsolation::Landlock => ("landlock", None),
            // The shim mounts a /proc of its own, which the kernel refuses under a masked one.
            PodIsolation::Namespaces => ("namespaces", Some("Unmasked")),
        };
        json!({
            "name": AGENT_CONTAINER,
            "image": self.args.image,
            "command": [
                "aee-shim", "run", "-p", format!("{CONFIGURATION}/plan.json"), "--workspace", WORKSPACE,
                "--name", self.args.name, "--isolation", isolation, "--audit", log_path(), "--",
            ],
            "args": literal(self.command.iter().cloned()),
            "workingDir": WORKSPACE,
            "env": env.collect::<Value>(),
            "resources": { "limits": limits },
            "securityContext": security_context(proc_mount),
            "volumeMounts": mounts(&VOLUMES.map(|(name, _)| name), Some(HOME_SUB_PATH)),
        })
    }

    /// Returns the container that makes the home, and puts the lockfiles in the workspace.
    fn preparing_container(&self) -> Value {
        let pairs = self
            .lockfiles
            .iter()
            .flat_map(|(key, path)| [format!("{CONFIGURATION}/{key}"), format!("{WORKSPACE}/{path}")]);
        let words = [format!("{HOME}/{HOME_SUB_PATH}")].into_iter().chain(pairs);
        self.helper("prepare", PREPARE_SCRIPT, words, &["home", "workspace", "plan"]).into_iter().collect()
    }

    /// Returns the sidecar whose output is the audit log, so that the cluster's log collector keeps it.
    fn log_container(&self) -> Value {
        let fields = self.helper("audit", FOLLOW_SCRIPT, [log_path()], &["audit"]);
        fields.into_iter().chain([("restartPolicy", json!("Always"))]).collect()
    }

    /// Returns the fields of a container that runs a shell script with `words` as its arguments.
    fn helper(
        &self,
        name: &str,
        script: &str,
        words: impl IntoIterator<Item = String>,
        volumes: &[&str],
    ) -> [(&'static str, Value); 7] {
        [
            ("name", json!(name)),
            ("image", json!(self.args.image)),
            ("command", json!(["sh", "-ec", script, "sh"])),
            ("args", literal(words)),
            // A namespace with a quota refuses a container that has no limits.
            (
                "resources",
                json!({
                    "requests": { "cpu": "5m", "memory": "8Mi" },
                    "limits": { "cpu": "500m", "memory": "64Mi" },
                }),
            ),
            ("securityContext", security_context(None)),
            ("volumeMounts", mounts(volumes, None)),
        ]
    }
}

fn log_path() -> String {
    format!("{LOG_DIRECTORY}/audit.jsonl")
}

fn without_nulls<const N: usize>(fields: [(&str, Value); N]) -> Value {
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

/// Escapes a container's arguments. Kubernetes would expand `$(NAME)`, and could put a secret there.
fn literal(words: impl IntoIterator<Item = String>) -> Value {
    words.into_iter().map(|word| word.replace('$', "$$")).collect()
}

/// Writes a number of bytes in the largest unit that divides it.
fn quantity(bytes: u64) -> String {
    match [("Gi", 30), ("Mi", 20)].into_iter().find(|(_, shift)| bytes.trailing_zeros() >= *shift) {
        Some((unit, shift)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

fn security_context(proc_mount: Option<&str>) -> Value {
    without_nulls([
        ("allowPrivilegeEscalation", json!(false)),
        ("readOnlyRootFilesystem", json!(true)),
        ("capabilities", json!({ "drop": ["ALL"] })),
        ("procMount", json!(proc_mount)),
    ])
}

/// Returns the mounts of the volumes with these names. `home` is the directory of the home's volume to mount.
fn mounts(names: &[&str], home: Option<&str>) -> Value {
    let mount = |(name, path)| {
        without_nulls([
            ("name", json!(name)),
            ("mountPath", json!(path)),
            ("readOnly", json!((path == CONFIGURATION).then_some(true))),
            ("subPath", json!(home.filter(|_| path == HOME))),
        ])
    };
    VOLUMES.into_iter().filter(|(name, _)| names.contains(name)).map(mount).collect()
}

/// Returns the variables that the container takes from the Secret `name`. A key that the launch can do without
/// is optional, or Kubernetes would not start the pod without it.
fn secret_variables(policy: &Policy, name: &str) -> Vec<Value> {
    let mut is_required = BTreeMap::<_, bool>::new();
    for (rule, secret) in policy.secrets() {
        for variable in secret.source_variables() {
            *is_required.entry(variable).or_default() |=
                secret.sources.len() == 1 && !rule.optional && secret.unless.is_empty();
        }
    }
    let variable = |(key, is_required): (&String, bool)| {
        let reference = match is_required {
            true => json!({ "name": name, "key": key }),
            false => json!({ "name": name, "key": key, "optional": true }),
        };
        json!({ "name": key, "valueFrom": { "secretKeyRef": reference } })
    };
    is_required.into_iter().map(variable).collect()
}

/// Counts the GPUs that the policy grants. `all` counts as one.
pub fn gpu_count(policy: &Policy) -> usize {
    let listed = |effect| {
        policy.rules.iter().filter(move |rule| rule.effect == effect).flat_map(|rule| match &rule.kind {
            Kind::Gpu(gpus) => gpus.list.iter().filter(|gpu| !gpus.except.contains(gpu)).collect(),
            _ => Vec::new(),
        })
    };
    let granted = listed(Effect::Allow)
        .filter(|gpu| !listed(Effect::Deny).any(|denied| denied == *gpu || *denied == Gpu::All));
    granted.map(|gpu| format!("{gpu:?}")).collect::<BTreeSet<_>>().len()
}
