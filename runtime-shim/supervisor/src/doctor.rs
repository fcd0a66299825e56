//! `aee-shim doctor`: builds a real sandbox, starts nothing in it, and says what was found.

use std::fmt;

use aee_confine::{NEWEST_ABI, Part, SOCKET_ABI};
use aee_plan::printable;
use serde_json::{Value, json};

use crate::enforcement::{Enforcement, Host, NO_LANDLOCK, shortfall};
use crate::launch;
use crate::{Error, Isolation, Options, advice};

const LANDLOCK_ONLY_LIMITS: [&str; 2] = [
    "without namespaces, each call that names a path waits for the broker, so work on many files is slower",
    "without namespaces, the host's mounts and network interfaces show inside, and a program that sets out to can learn the names and sizes of its files",
];

/// Features that only some policies need.
const EXTRAS: [&str; 3] = ["cgroups", "ebpf", "gpu"];

#[derive(Default)]
pub struct Diagnosis {
    /// Whether `run` would start a command.
    pub ready: bool,
    /// `None` if no sandbox can be built.
    isolation: Option<&'static str>,
    features: Vec<(&'static str, bool, String)>,
    rules: Vec<(String, Enforcement, String)>,
    notes: Vec<String>,
}

/// Lists each rule only if `with_rules`.
pub fn diagnose(options: &Options, with_rules: bool) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let mut host = None;
    let built = rehearse(options, &mut host, &mut diagnosis.notes);
    let host = host.unwrap_or_else(Host::probe);
    let (cause, landlock_only) =
        (host.landlock_only.as_ref().and_then(|reason| reason.cause.as_ref()), host.landlock_only.is_some());
    let namespaces = match (&built, cause) {
        (_, Some(cause)) => Some(Err(cause.to_string())),
        (Err(Error::Refused(_) | Error::Layout(_) | Error::Direct(_)), _) => None,
        _ if landlock_only || options.isolation == Isolation::Landlock => None,
        (Err(error), _) => Some(Err(error.to_string())),
        (Ok(()), _) => Some(Ok("user, mount, PID, network, IPC, UTS and cgroup".to_owned())),
    };
    diagnosis.isolation = built.is_ok().then_some(if landlock_only { "landlock" } else { "namespaces" });
    let landlock = match host.landlock_abi {
        0 => NO_LANDLOCK.to_owned(),
        abi => format!("ABI {abi}, used up to {}", abi.min(NEWEST_ABI)),
    };
    let seccomp = aee_sys::has_seccomp_filters();
    diagnosis.features = vec![
        ("landlock", host.landlock_abi > 0, landlock),
        (
            "seccomp",
            seccomp,
            if seccomp { "filters" } else { "this kernel takes no seccomp filters; use one built with them" }
                .to_owned(),
        ),
        (
            "listener",
            host.has_listener,
            if host.has_listener { "for the broker" } else { aee_files::NO_LISTENER }.to_owned(),
        ),
    ];
    diagnosis
        .features
        .extend(namespaces.map(|found| ("namespaces", found.is_ok(), found.unwrap_or_else(|why| why))));
    for (name, part, detail) in
        [("nftables", Part::Gateway, "for the gateway"), ("proc", Part::Processes, "of the sandbox's own")]
            .into_iter()
            .filter(|(_, part, _)| {
                built.is_ok() && !landlock_only && !(options.direct && *part == Part::Gateway)
            })
    {
        diagnosis.features.push((
            name,
            host.lacks(part).is_none(),
            host.lacks(part).unwrap_or_else(|| detail.to_owned()),
        ));
    }

    let ebpf = match &built {
        Err(Error::Direct(error)) => Err(error.to_string()),
        Ok(()) if options.direct => Ok("the programs load and attach".to_owned()),
        _ => aee_direct::check_host()
            .map(|()| "this user has the capabilities; `doctor --network direct` tries it".to_owned())
            .map_err(|_| {
                "--network direct takes Linux 5.15, and root or CAP_BPF and CAP_NET_ADMIN".to_owned()
            }),
    };
    for (name, found) in
        EXTRAS.into_iter().zip([aee_quota::describe_cgroups(), ebpf, aee_quota::describe_gpus()])
    {
        diagnosis.features.push((name, found.is_ok(), found.unwrap_or_else(|reason| reason)));
    }

    let mut enforcement_of_rules = host.enforcement_of_rules(&options.plan);
    if let Err(error) = &built {
        diagnosis.notes.extend(error.lines());
        enforcement_of_rules
            .iter_mut()
            .for_each(|holding| holding.held = Enforcement::Unenforced("no sandbox can be built".to_owned()));
    }
    diagnosis.ready = built.is_ok() && seccomp && !shortfall(&enforcement_of_rules, false).1;
    diagnosis.rules = enforcement_of_rules
        .iter()
        .filter(|_| with_rules)
        .map(|rule| (rule.origin.rule.clone(), rule.held.clone(), (rule.text)()))
        .collect();
    if host.landlock_abi < SOCKET_ABI && !landlock_only {
        let note = "before Landlock ABI 9, a datagram can be sent to a host socket that appears inside a grant after the launch";
        diagnosis.notes.push(note.to_owned());
    }
    if host.landlock_abi == 1 {
        diagnosis
            .notes
            .push("with Landlock ABI 1, renaming or linking across directories fails with EXDEV".to_owned());
    }
    diagnosis.notes.extend(LANDLOCK_ONLY_LIMITS.iter().filter(|_| landlock_only).map(ToString::to_string));
    diagnosis.notes.extend(cause.map(advice::for_namespaces).unwrap_or_default());
    diagnosis
}

fn rehearse(options: &Options, host: &mut Option<Host>, notes: &mut Vec<String>) -> Result<(), Error> {
    let workspace = match launch::workspace(options.workspace.as_deref()) {
        // The host can be examined from anywhere.
        Err(error) if options.workspace.is_none() => {
            notes.push(error.to_string());
            "/nonexistent/workspace".into()
        }
        chosen => chosen?,
    };
    let mut prepared = launch::prepare(options, workspace, None)?;
    let built = prepared.build(options).map(drop);
    *host = Some(prepared.host);
    notes.extend(prepared.notices);
    built
}

fn note(held: &Enforcement) -> Option<&str> {
    match held {
        Enforcement::Watched(note) => Some(note),
        Enforcement::Capped(note) | Enforcement::Unenforced(note) => Some(note),
        Enforcement::Kernel | Enforcement::Gateway | Enforcement::Broker => None,
    }
}

impl Diagnosis {
    pub fn json(&self) -> Value {
        let feature = |(name, available, detail): &(&str, bool, String)| {
            ((*name).to_owned(), json!({ "available": available, "detail": detail }))
        };
        let rule = |(rule, held, text): &(String, Enforcement, String)| json!({ "rule": rule, "text": text, "held": held.name(), "note": note(held) });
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
        for (name, available, detail) in &self.features {
            let missing = if EXTRAS.contains(name) { "no" } else { "NO" };
            line(format!("{name:<11} {:<4} {detail}", if *available { "yes" } else { missing }))?;
        }
        let mut last_note = None;
        for (index, (rule, held, text)) in self.rules.iter().enumerate() {
            if index == 0 {
                line(String::new())?;
            }
            line(format!("{:<11} {rule:<16} {text}", held.name()))?;
            if let Some(note) = note(held).filter(|note| last_note.replace(*note) != Some(note)) {
                line(format!("{:28} {note}", ""))?;
            }
        }
        line(String::new())?;
        self.notes.iter().try_for_each(|note| line(format!("note: {note}")))?;
        let how = if self.isolation == Some("landlock") { ", without namespaces" } else { "" };
        line(format!("a sandbox {} start here{how}", if self.ready { "can" } else { "cannot" }))
    }
}
