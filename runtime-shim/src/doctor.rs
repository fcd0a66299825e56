//! Implements `aee-shim doctor`, which builds a real sandbox, starts nothing in it, and says what it found.

use std::fmt;

use aee_confine::{NEWEST_ABI, SOCKET_ABI, SetupPart};
use aee_enforcement::{Enforcement, Host, NO_LANDLOCK, advice, shortfall};
use aee_plan::printable;
use aee_supervisor::{Error, Isolation, Options, Rehearsal};
use serde_json::{Value, json};

const LANDLOCK_ONLY_LIMITS: [&str; 2] = [
    "without namespaces, each call that names a path waits for the broker, so work on many files is slower",
    "without namespaces, the host's mounts and network interfaces show inside, and a program that sets out to can learn the names and sizes of its files",
];

/// What a host offers, and how it would enforce each rule of a policy.
pub struct Diagnosis {
    /// `run` would start a command.
    pub ready: bool,
    /// This is `None` if no sandbox can be built.
    isolation: Option<&'static str>,
    features: Vec<Feature>,
    rules: Vec<RuleLine>,
    notes: Vec<String>,
}

/// Something that aee uses from the host.
struct Feature {
    name: &'static str,
    is_available: bool,
    /// Only some policies need it.
    is_optional: bool,
    /// This says what the host offers, or else why it does not.
    detail: String,
}

impl Feature {
    fn new(name: &'static str, found: Result<impl ToString, impl ToString>) -> Self {
        let is_available = found.is_ok();
        let detail = found.map_or_else(|why| why.to_string(), |offered| offered.to_string());
        Self { name, is_available, is_optional: false, detail }
    }

    fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

struct RuleLine {
    label: String,
    enforcement: Enforcement,
    text: String,
}

/// Examines the host. The diagnosis lists each rule only if `with_rules`.
pub fn diagnose(options: &Options, with_rules: bool) -> Diagnosis {
    let Rehearsal { built, host, notices: mut notes } = aee_supervisor::rehearse(options);
    let has_seccomp = aee_sys::has_seccomp_filters();
    let mut features = kernel_features(&host, has_seccomp);
    features.extend(namespace_features(options, &host, built.as_ref().err()));
    features.extend([
        Feature::new("cgroups", aee_quota::describe_cgroups()).optional(),
        ebpf_feature(options, built.as_ref().err()).optional(),
        Feature::new("gpu", aee_quota::describe_gpus()).optional(),
    ]);

    let mut rules = host.enforcement_of_rules(&options.plan);
    if let Err(error) = &built {
        notes.extend(error.lines());
        for rule in &mut rules {
            rule.enforcement = Enforcement::Unenforced("no sandbox can be built".to_owned());
        }
    }
    notes.extend(host_notes(&host));
    let mode = if host.landlock_only.is_some() { "landlock" } else { "namespaces" };
    Diagnosis {
        ready: built.is_ok() && has_seccomp && !shortfall(&rules, false).stops,
        isolation: built.is_ok().then_some(mode),
        features,
        rules: rules
            .into_iter()
            .filter(|_| with_rules)
            .map(|rule| RuleLine {
                text: rule.text(),
                label: rule.origin.rule,
                enforcement: rule.enforcement,
            })
            .collect(),
        notes,
    }
}

fn kernel_features(host: &Host, has_seccomp: bool) -> Vec<Feature> {
    let landlock = match host.landlock_abi {
        0 => Err(NO_LANDLOCK),
        abi => Ok(format!("ABI {abi}, used up to {}", abi.min(NEWEST_ABI))),
    };
    let no_seccomp = "this kernel takes no seccomp filters; use one built with them";
    vec![
        Feature::new("landlock", landlock),
        Feature::new("seccomp", has_seccomp.then_some("filters").ok_or(no_seccomp)),
        Feature::new("listener", host.has_listener.then_some("for the broker").ok_or(aee_files::NO_LISTENER)),
    ]
}

/// Returns the features that come with namespaces, or none if namespaces were not tried.
fn namespace_features(options: &Options, host: &Host, failure: Option<&Error>) -> Vec<Feature> {
    let namespaces = |found: Result<&str, &dyn fmt::Display>| vec![Feature::new("namespaces", found)];
    if let Some(reason) = &host.landlock_only {
        return reason.cause.as_ref().map(|cause| namespaces(Err(cause))).unwrap_or_default();
    }
    match failure {
        Some(Error::Refused(_) | Error::Files(_) | Error::Direct(_)) => return Vec::new(),
        _ if options.isolation == Isolation::Landlock => return Vec::new(),
        Some(error) => return namespaces(Err(error)),
        None => {}
    }
    let mut features = namespaces(Ok("user, mount, PID, network, IPC, UTS and cgroup"));
    let part = |name, part, purpose: &str| Feature::new(name, host.lacks(part).map_or(Ok(purpose), Err));
    if !options.direct {
        features.push(part("nftables", SetupPart::Gateway, "for the gateway"));
    }
    features.push(part("proc", SetupPart::Processes, "of the sandbox's own"));
    features
}

fn ebpf_feature(options: &Options, failure: Option<&Error>) -> Feature {
    let found = match failure {
        Some(Error::Direct(error)) => return Feature::new("ebpf", Err::<&str, _>(error)),
        None if options.direct => Ok("the programs load and attach"),
        _ => aee_direct::check_host()
            .map(|()| "this user has the capabilities; `doctor --network direct` tries it")
            .or(Err("--network direct takes Linux 5.15, and root or CAP_BPF and CAP_NET_ADMIN")),
    };
    Feature::new("ebpf", found)
}

/// Returns what a user should know of this host, whatever the policy.
fn host_notes(host: &Host) -> Vec<String> {
    let mut notes = Vec::new();
    if host.landlock_abi < SOCKET_ABI && host.landlock_only.is_none() {
        let note = "before Landlock ABI 9, a datagram can be sent to a host socket that appears inside a grant after the launch";
        notes.push(note.to_owned());
    }
    if host.landlock_abi == 1 {
        notes.push("with Landlock ABI 1, renaming or linking across directories fails with EXDEV".to_owned());
    }
    if let Some(reason) = &host.landlock_only {
        notes.extend(LANDLOCK_ONLY_LIMITS.map(str::to_owned));
        notes.extend(reason.cause.iter().flat_map(advice::for_namespaces));
    }
    notes
}

impl RuleLine {
    fn note(&self) -> Option<&str> {
        match &self.enforcement {
            Enforcement::Watched(note) => Some(note),
            Enforcement::Capped(note) | Enforcement::Unenforced(note) => Some(note),
            Enforcement::Kernel | Enforcement::Gateway | Enforcement::Broker => None,
        }
    }
}

impl Diagnosis {
    pub fn json(&self) -> Value {
        let feature = |feature: &Feature| {
            (feature.name.to_owned(), json!({ "available": feature.is_available, "detail": feature.detail }))
        };
        let rule = |rule: &RuleLine| json!({ "rule": rule.label, "text": rule.text, "held": rule.enforcement.name(), "note": rule.note() });
        json!({
            "ok": self.ready,
            "isolation": self.isolation,
            "host": self.features.iter().map(feature).collect::<serde_json::Map<_, _>>(),
            "rules": self.rules.iter().map(rule).collect::<Vec<_>>(),
            "notes": self.notes,
        })
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |text: String| writeln!(f, "{}", printable(&text));
        for Feature { name, is_available, is_optional, detail } in &self.features {
            let missing = if *is_optional { "no" } else { "NO" };
            line(format!("{name:<11} {:<4} {detail}", if *is_available { "yes" } else { missing }))?;
        }
        let mut last_note = None;
        for (index, rule) in self.rules.iter().enumerate() {
            if index == 0 {
                line(String::new())?;
            }
            line(format!("{:<11} {:<16} {}", rule.enforcement.name(), rule.label, rule.text))?;
            if let Some(note) = rule.note().filter(|note| last_note.replace(*note) != Some(note)) {
                line(format!("{:28} {note}", ""))?;
            }
        }
        line(String::new())?;
        self.notes.iter().try_for_each(|note| line(format!("note: {note}")))?;
        let how = if self.isolation == Some("landlock") { ", without namespaces" } else { "" };
        line(format!("a sandbox {} start here{how}", if self.ready { "can" } else { "cannot" }))
    }
}
