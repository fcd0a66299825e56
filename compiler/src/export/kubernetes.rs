//! Exports a policy as Kubernetes manifests: a NetworkPolicy, a Pod and a ConfigMap with the plan.
//!
//! The cluster enforces the resource limits and a coarse network policy. `aee-shim` runs inside the pod, and
//! enforces the whole policy.

use std::collections::{BTreeMap, BTreeSet};

use aee_lang::{Effect, Endpoint, FileAction, Gpu, Host, Kind, Limit, Policy, Ports, Protocol, Rule};
use aee_plan::{Architecture, Plan, Resource};
use ipnet::IpNet;
use serde_json::{Map, Value, json};
use yaml_rust2::{Yaml, YamlEmitter};

use super::{ExportError, LossRecorder, names_a_program};
use crate::arguments::ExportArgs;
use crate::losses::LossKind::{NotCarried, PermitsMore};

const WORKSPACE: &str = "/workspace";
const HOME: &str = "/home/agent";
/// The user and group that the pod runs as.
const POD_USER_ID: u32 = 10_000;
const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;
const DNS_PORT: u16 = 53;

/// Returns the manifests as one stream of YAML documents.
pub fn manifests(
    args: &ExportArgs,
    mut plan: Plan,
    command: &[String],
    recorder: &mut LossRecorder<'_>,
) -> Result<String, ExportError> {
    let name = &args.name;
    let labels = json!({ "app.kubernetes.io/name": args.name });
    let object = |version: &str, kind: &str, key: &str, body: Value| json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name, "labels": labels }, key: body });
    let pod = pod(args, &plan, command, recorder);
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
    let network = json!({ "podSelector": { "matchLabels": labels }, "policyTypes": ["Ingress", "Egress"], "egress": egress(recorder.policy) });
    for rule in &recorder.policy.rules {
        note_losses(rule, name, recorder);
    }
    recorder.general(NotCarried, &format!("the node needs the profile of `--to kubernetes-seccomp`, as seccomp/aee/{name}.json in the kubelet's directory"));
    recorder.general(
        NotCarried,
        &format!(
            "paths are those of the image, {}, which must hold aee-shim; the workspace starts empty",
            args.image
        ),
    );

    let objects = [
        object("networking.k8s.io/v1", "NetworkPolicy", "spec", network),
        object("v1", "Pod", "spec", pod),
        object("v1", "ConfigMap", "data", json!({ "plan.json": plan })),
    ];
    objects.iter().map(yaml).collect()
}

fn yaml(object: &Value) -> Result<String, ExportError> {
    let mut text = String::new();
    YamlEmitter::new(&mut text).dump(&to_yaml(object))?;
    Ok(text + "\n")
}

/// Converts JSON to YAML. Kubernetes reads YAML 1.1, where `y` and `1_0` are not strings, so everything but a
/// plain word is written as in JSON.
fn to_yaml(value: &Value) -> Yaml {
    let is_word = |text: &str| {
        text.len() > 1
            && text.starts_with(char::is_alphabetic)
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c))
    };
    let escape = |c: char| if aee_lang::is_hidden(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    match value {
        Value::Array(items) => Yaml::Array(items.iter().map(to_yaml).collect()),
        Value::Object(fields) => Yaml::Hash(
            fields.iter().map(|(key, field)| (Yaml::String(key.clone()), to_yaml(field))).collect(),
        ),
        Value::String(text) if is_word(text) => Yaml::String(text.clone()),
        // The emitter writes a `Real` as it stands.
        other => Yaml::Real(other.to_string().chars().map(escape).collect()),
    }
}

/// The pod's writable directories, each an `emptyDir` volume, by volume name and mount path.
const SCRATCH_VOLUMES: [(&str, &str); 3] = [("workspace", WORKSPACE), ("home", HOME), ("tmp", "/tmp")];

/// Returns the pod's one container, which runs `command` under the shim.
fn container(args: &ExportArgs, plan: &Plan, command: &[String], recorder: &LossRecorder<'_>) -> Value {
    let amount = |resource| plan.limit(resource).map(|(quota, _)| quota.amount);
    let bytes = |amount: u64| match [("Gi", 30), ("Mi", 20)]
        .into_iter()
        .find(|(_, shift)| amount.trailing_zeros() >= *shift)
    {
        Some((unit, shift)) => format!("{}{unit}", amount >> shift),
        None => amount.to_string(),
    };
    let limits = [
        amount(Resource::Memory).map(|amount| ("memory", bytes(amount))),
        amount(Resource::Cpu).map(|thousandths| ("cpu", format!("{thousandths}m"))),
        Some(gpu_count(recorder.policy))
            .filter(|count| *count > 0)
            .map(|count| ("nvidia.com/gpu", count.to_string())),
    ];
    let env = [json!({ "name": "HOME", "value": HOME })]
        .into_iter()
        .chain(secret_variables(recorder.policy, &args.name));
    let mounts = SCRATCH_VOLUMES.iter().map(|(name, at)| json!({ "name": name, "mountPath": at }));
    json!({
        "name": "agent",
        "image": args.image,
        "command": ["aee-shim", "run", "-p", "/etc/aee/plan.json", "--workspace", WORKSPACE, "--"],
        // Kubernetes would expand `$(NAME)`, and could put a secret there.
        "args": command.iter().map(|word| word.replace("$$", "$$$$").replace("$(", "$$(")).collect::<Vec<_>>(),
        "workingDir": WORKSPACE,
        "env": env.collect::<Vec<_>>(),
        "resources": { "limits": limits.into_iter().flatten().collect::<Value>() },
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            // The shim mounts a /proc of its own, which the kernel refuses under a masked one.
            "procMount": "Unmasked",
        },
        "volumeMounts": mounts.chain([json!({ "name": "plan", "mountPath": "/etc/aee", "readOnly": true })]).collect::<Vec<_>>(),
    })
}

/// Returns the variables that the container takes from the Secret `name`. A key that the launch can do without
/// is optional, or Kubernetes would hold the pod back for it.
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

/// Returns the pod's `spec`.
fn pod(args: &ExportArgs, plan: &Plan, command: &[String], recorder: &LossRecorder<'_>) -> Value {
    let container = container(args, plan, command, recorder);
    let volumes = SCRATCH_VOLUMES.iter().map(|(name, _)| json!({ "name": name, "emptyDir": {} }));
    let deadline_seconds =
        plan.limit(Resource::Time).map(|(milliseconds, _)| milliseconds.amount.div_ceil(1000));
    let architecture = if plan.architecture == Architecture::X86_64 { "amd64" } else { "arm64" };
    let fields = [
        ("restartPolicy", json!("Never")),
        ("automountServiceAccountToken", json!(false)),
        ("enableServiceLinks", json!(false)),
        ("hostUsers", json!(false)),
        ("runtimeClassName", json!(args.runtime_class)),
        ("activeDeadlineSeconds", json!(deadline_seconds)),
        ("nodeSelector", json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture })),
        (
            "securityContext",
            json!({
                "runAsNonRoot": true,
                "runAsUser": POD_USER_ID,
                "runAsGroup": POD_USER_ID,
                "fsGroup": POD_USER_ID,
                "seccompProfile": { "type": "Localhost", "localhostProfile": format!("aee/{}.json", args.name) },
            }),
        ),
        ("containers", json!([container])),
        ("volumes", volumes.chain([json!({ "name": "plan", "configMap": { "name": args.name } })]).collect()),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

/// Counts the GPUs that the policy grants. `all` counts as one.
fn gpu_count(policy: &Policy) -> usize {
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

/// Returns each endpoint that a rule names, with its protocol and the rule's exceptions.
fn destinations(rule: &Rule) -> Vec<(Protocol, &Endpoint, &[Endpoint])> {
    match &rule.kind {
        Kind::Connect { protocol, endpoints } => {
            endpoints.list.iter().map(|end| (*protocol, end, &endpoints.except[..])).collect()
        }
        Kind::Web(web) => web
            .urls
            .list
            .iter()
            .chain(&web.files)
            .map(|url| (Protocol::Tcp, &url.endpoint, &[][..]))
            .collect(),
        Kind::Route(route) => vec![(Protocol::Tcp, &route.to.endpoint, &[])],
        _ => Vec::new(),
    }
}

fn is_name(endpoint: &Endpoint) -> bool {
    matches!(endpoint.host, Host::Name(_) | Host::Subdomains(_) | Host::Any)
}

/// Returns the NetworkPolicy's egress rules. A NetworkPolicy cannot match host names, so a name opens its
/// port to any address that is not link-local.
fn egress(policy: &Policy) -> Vec<Value> {
    let rules_with = |effect| policy.rules.iter().filter(move |rule| rule.effect == effect);
    let denies = rules_with(Effect::Deny)
        .filter(|rule| rule.by.is_empty() && matches!(rule.kind, Kind::Connect { .. }));
    let denied: Vec<_> = denies.flat_map(destinations).filter(|(.., spared)| spared.is_empty()).collect();
    let blocks = |texts: [&str; 2]| {
        texts.into_iter().filter_map(|text| text.parse::<IpNet>().ok()).collect::<Vec<_>>()
    };
    let mut rules = Vec::new();
    let mut seen = BTreeSet::new();
    let mut needs_dns = false;
    for (protocol, endpoint, excepted) in rules_with(Effect::Allow).flat_map(destinations) {
        let Ports { first, last } = endpoint.ports;
        let closed = denied
            .iter()
            .filter(|(denied_protocol, ..)| *denied_protocol == protocol)
            .map(|(_, end, _)| *end)
            .chain(excepted);
        let closed = closed.filter(|end| end.ports.contains(first) && end.ports.contains(last));
        let mut closed: Vec<_> = closed
            .filter_map(|end| if let Host::Block(block) = end.host { Some(block) } else { None })
            .collect();
        let open = match endpoint.host {
            Host::Block(block) if !block.network().is_loopback() => vec![block],
            _ if is_name(endpoint) => {
                closed.extend(blocks(["169.254.0.0/16", "fe80::/10"]));
                blocks(["0.0.0.0/0", "::/0"])
            }
            _ => continue,
        };
        needs_dns |= is_name(endpoint);
        let peer = |block: &IpNet| {
            let except: BTreeSet<_> = closed.iter().filter(|inner| block.contains(*inner)).collect();
            let fields = [("cidr", json!(block))]
                .into_iter()
                .chain((!except.is_empty()).then(|| ("except", json!(except))));
            (!closed.iter().any(|outer| outer.contains(block)))
                .then(|| json!({ "ipBlock": fields.collect::<Value>() }))
        };
        let mut port = Map::from_iter([(
            "protocol".to_owned(),
            json!(if protocol == Protocol::Udp { "UDP" } else { "TCP" }),
        )]);
        if endpoint.ports != Ports::ALL {
            port.insert("port".to_owned(), json!(first));
            if last > first {
                port.insert("endPort".to_owned(), json!(last));
            }
        }
        // An empty `to` would mean everywhere.
        let to: Vec<_> = open.iter().filter_map(peer).collect();
        if !to.is_empty() {
            let rule = json!({ "to": to, "ports": [port] });
            if seen.insert(rule.to_string()) {
                rules.push(rule);
            }
        }
    }
    if needs_dns {
        let resolver = json!({
            "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "kube-system" } },
            "podSelector": { "matchLabels": { "k8s-app": "kube-dns" } },
        });
        let ports = ["UDP", "TCP"].map(|protocol| json!({ "protocol": protocol, "port": DNS_PORT }));
        rules.push(json!({ "to": [resolver], "ports": ports }));
    }
    rules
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
            "a NetworkPolicy knows no names, so it opens that port to any address; the shim holds the rule"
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
            (NotCarried, "a pod has no such limit of its own, so only the shim holds it".to_owned())
        }
        _ => return,
    };
    recorder.rule(rule, change, &why);
}
