//! Exports a policy as an OCI runtime configuration: an empty root, with this host's granted files
//! bind-mounted into it.
//!
//! No shim runs in the container, so it has no network, and rules that need the broker or the gateway are
//! listed as losses.

use aee_review::programs::command_outside;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use aee_lang::{Effect, Evaluator, FileAction, Kind, Limit, Places, Policy, Request, Rule};
use aee_plan::{Plan, Resource};
use serde_json::{Map, Value, json};

use super::mounts::{self, Layout, Mount};
use super::{ExportError, LossRecorder, names_a_program, seccomp};
use crate::losses::LossKind::{NotCarried, PermitsMore};
use aee_load::{absolute_pattern, as_file_deny, file_deny};

/// The period of the cgroup's CPU quota, in microseconds.
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// Returns the contents of `config.json`.
pub fn configuration(
    plan: &Plan,
    places: &Places,
    sources: &[PathBuf],
    command: &[String],
    recorder: &mut LossRecorder<'_>,
) -> Result<Value, ExportError> {
    let layout = mounts::layout(&with_controls(recorder.policy, places, sources), places)?;
    note_file_and_rule_losses(&layout, places, recorder);
    let (mounts, read_only) = mount_entries(&layout)?;
    let linux = linux_section(plan, &read_only, recorder)?;
    let is_shown = Path::new(&places.workspace).ancestors().find_map(|above| layout.mounts.get(above));
    let nothing: [&str; 0] = [];
    Ok(json!({
        "ociVersion": "1.0.2",
        "root": { "path": "rootfs", "readonly": true },
        "hostname": "aee",
        "process": {
            "terminal": false,
            "user": { "uid": 0, "gid": 0 },
            "args": command,
            "env": environment(plan, recorder.policy, places),
            "cwd": if let Some(Mount::Bind(..)) = is_shown { &places.workspace } else { "/" },
            "capabilities": { "bounding": nothing, "effective": nothing, "permitted": nothing, "inheritable": nothing, "ambient": nothing },
            "noNewPrivileges": true,
        },
        "mounts": mounts,
        "linux": linux,
    }))
}

/// Records the losses of everything but the seccomp profile.
fn note_file_and_rule_losses(layout: &Layout, places: &Places, recorder: &mut LossRecorder<'_>) {
    for (path, why) in &layout.refused {
        recorder.general(NotCarried, &format!("{}: {why}", path.display()));
    }
    if Path::new(&places.workspace).join(".git").is_file() {
        recorder.general(NotCarried, "the git directories of a linked worktree; grant them by their paths");
    }
    recorder.general(
        NotCarried,
        "the sandbox's own /etc/hosts, so `localhost` is no name unless the host's is granted",
    );
    for rule in &recorder.policy.rules {
        note_losses(rule, recorder);
    }
    recorder.general(
        PermitsMore,
        "file rules cover what exists now: a protected file that appears later, or takes a link's place, is not covered",
    );
    recorder.general(PermitsMore, "a host's socket or named pipe inside a granted directory can be used");
}

/// Returns the entries of `mounts`, and the paths that the runtime makes read-only after mounting them.
fn mount_entries(layout: &Layout) -> Result<(Vec<Value>, Vec<&str>), ExportError> {
    let system = |at: &str, kind: &str, options: &[&str]| json!({ "destination": at, "type": kind, "source": kind, "options": options });
    let mut mounts = vec![
        system("/proc", "proc", &["nosuid", "noexec", "nodev"]),
        system("/dev", "tmpfs", &["nosuid", "strictatime", "mode=755", "size=65536k"]),
        system("/dev/pts", "devpts", &["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620"]),
    ];
    let mut read_only = vec!["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];
    for (path, mount) in &layout.mounts {
        let at = path.to_str().ok_or_else(|| ExportError::PathNotUtf8(path.clone()))?;
        let bind = |source: &Path, options: Vec<&str>| json!({ "destination": at, "type": "bind", "source": source.to_str(), "options": options });
        mounts.push(match mount {
            Mount::Private { exec } => {
                system(at, "tmpfs", &["nosuid", "nodev", if *exec { "exec" } else { "noexec" }, "mode=1777"])
            }
            // It is made read-only through `readonlyPaths`, after the mounts inside it have been made.
            Mount::Mask { is_directory: true } => {
                read_only.push(at);
                system(at, "tmpfs", &["nosuid", "nodev", "mode=111"])
            }
            // A device on a `nodev` mount cannot be opened.
            Mount::Mask { .. } => {
                bind(Path::new("/dev/null"), vec!["bind", "ro", "nodev", "nosuid", "noexec"])
            }
            Mount::Bind(real, access) => {
                let limits = [
                    (!access.write, "ro"),
                    (!access.write, "rro"),
                    (!access.exec, "noexec"),
                    (!path.starts_with("/dev"), "nodev"),
                ];
                bind(
                    real,
                    ["rbind", "nosuid"]
                        .into_iter()
                        .chain(limits.iter().filter(|(set, _)| *set).map(|(_, word)| *word))
                        .collect(),
                )
            }
        });
    }
    Ok((mounts, read_only))
}

/// Returns the `linux` section. A caller other than root gets a user namespace in which it is root.
fn linux_section(
    plan: &Plan,
    read_only: &[&str],
    recorder: &mut LossRecorder<'_>,
) -> Result<Map<String, Value>, ExportError> {
    let (user, group) = effective_ids()?;
    let namespaces =
        ["pid", "network", "ipc", "uts", "mount"].into_iter().chain((user != 0).then_some("user"));
    let mut linux = Map::from_iter([
        ("namespaces".to_owned(), namespaces.map(|kind| json!({ "type": kind })).collect()),
        (
            "maskedPaths".to_owned(),
            json!([
                "/proc/acpi",
                "/proc/kcore",
                "/proc/keys",
                "/proc/timer_list",
                "/proc/scsi",
                "/sys/firmware"
            ]),
        ),
        ("readonlyPaths".to_owned(), json!(read_only)),
        ("seccomp".to_owned(), seccomp::profile(plan.architecture, recorder)),
    ]);
    if user != 0 {
        for (key, id) in [("uidMappings", user), ("gidMappings", group)] {
            linux.insert(key.to_owned(), json!([{ "containerID": 0, "hostID": id, "size": 1 }]));
        }
    }
    if let Some(limits) = resources(plan) {
        linux.insert("resources".to_owned(), limits);
    }
    Ok(linux)
}

/// Returns the policy with the denies that the shim would add. A secret's file and a redacted one are
/// masked, and the policy's own files are read-only.
///
/// If `.git/hooks` or `.git/config` is read-only, so are the hooks directory or the
/// configuration files that git really uses.
fn with_controls(policy: &Policy, places: &Places, sources: &[PathBuf]) -> Policy {
    let git = |name: &str, words: &[&str]| {
        let inside = Request::File(
            FileAction::Write,
            absolute_pattern(&Path::new(&places.workspace).join(".git").join(name), &[]),
        );
        let decision = Evaluator::new(policy, places.clone()).decide(&inside);
        if decision.effect != Effect::Deny {
            return String::new();
        }
        let workspace = Path::new(&places.workspace);
        command_outside(workspace, "git")
            .and_then(|mut git| git.args(words).current_dir(workspace).output().ok())
            .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
            .unwrap_or_default()
    };
    let hooks = git("hooks", &["rev-parse", "--git-path", "hooks"]);
    let settings = git("config", &["config", "--null", "--show-origin", "--list"]);
    let of_git = hooks.lines().chain(settings.split('\0').filter_map(|origin| origin.strip_prefix("file:")));
    let kept = of_git.map(|path| Path::new(&places.workspace).join(path)).chain(sources.iter().cloned());
    let kept: BTreeSet<_> =
        kept.filter_map(|path| path.canonicalize().ok()).map(|path| absolute_pattern(&path, &[])).collect();
    let mut whole = policy.clone();
    whole.rules.extend(policy.secrets().filter_map(|(rule, _)| as_file_deny(rule)));
    let on_signing = policy.rules.iter().filter(|rule| matches!(rule.kind, Kind::Signing(_)));
    whole.rules.extend(on_signing.filter_map(as_file_deny));
    for rule in &policy.rules {
        let redacted = Vec::from_iter(rule.redacted_files().into_iter().cloned());
        if !redacted.is_empty() {
            whole.rules.push(file_deny(FileAction::Read, redacted, rule));
        }
    }
    whole
        .rules
        .extend(policy.rules.first().map(|any| file_deny(FileAction::Write, Vec::from_iter(kept), any)));
    whole
}

/// Returns this process's effective user and group IDs.
fn effective_ids() -> Result<(u32, u32), ExportError> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let id = |key: &str| {
        status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)?.parse().ok())
    };
    id("Uid:").zip(id("Gid:")).ok_or(ExportError::NotLinux)
}

/// Returns the container's variables. Only those of the caller's that `std.base` passes go into the file,
/// since any other may be a secret.
fn environment(plan: &Plan, policy: &Policy, places: &Places) -> Vec<String> {
    let base = aee_load::compile_text("aee 1\nuse std.base", plan.architecture).plan;
    let everyday = base.map(|base| base.env.apply(std::env::vars_os())).unwrap_or_default();
    let mut variables = plan.env.apply(everyday);
    for rule in &policy.rules {
        if let Kind::Directories { paths, variable: Some(name), .. } = &rule.kind
            && let Some(path) = paths.first().filter(|_| !plan.env.denies(name))
        {
            let mut names = places.paths_of(&path.anchor).concat();
            names.extend(path.segments.iter().filter_map(|segment| segment.literal().map(str::to_owned)));
            variables.insert(name.into(), format!("/{}", names.join("/")).into());
        }
    }
    variables.iter().map(|(name, value)| format!("{}={}", name.display(), value.display())).collect()
}

fn resources(plan: &Plan) -> Option<Value> {
    let amount = |resource| plan.limit(resource).map(|(quota, _)| quota.amount);
    let limits = [
        amount(Resource::Memory).map(|bytes| ("memory", json!({ "limit": bytes, "swap": bytes }))),
        amount(Resource::Cpu).map(|thousandths| {
            ("cpu", json!({ "quota": thousandths * CPU_PERIOD_MICROSECONDS / 1000, "period": CPU_PERIOD_MICROSECONDS }))
        }),
        amount(Resource::Processes).map(|count| ("pids", json!({ "limit": count }))),
    ];
    limits.iter().any(Option::is_some).then(|| limits.into_iter().flatten().collect())
}

/// Records how `rule` means something else in a container, if it does.
fn note_losses(rule: &Rule, recorder: &mut LossRecorder<'_>) {
    let is_built_in = recorder.policy.modules.contains_key(&rule.origin.source);
    let (change, why) = match &rule.kind {
        Kind::HarmfulWrites(_) => (PermitsMore, "a mount cannot judge what is written"),
        Kind::Commands(_) => (PermitsMore, "only the shim sees a program's arguments"),
        _ if !rule.unless.is_empty() => {
            (NotCarried, "a mount knows no `unless`, so it refuses those writes too")
        }
        _ if rule.instead.is_some() => (NotCarried, "a reader gets no stand-in"),
        _ if rule.effect == Effect::Deny => return,
        Kind::Connect { .. } | Kind::Web(_) | Kind::Listen(_) | Kind::Route(_) => {
            (NotCarried, "the container has no network but its own loopback")
        }
        Kind::Stdio(..) => (PermitsMore, "only `aee-shim mcp` filters a server's messages"),
        _ if rule.presentation.as_ref().is_some_and(|shown| shown.redacted) => {
            (NotCarried, "a mount cannot withhold credentials, so the files are left out")
        }
        _ if rule.presentation.is_some() => {
            (NotCarried, "the files are only at their own paths, and not in the cache")
        }
        _ if names_a_program(rule) => {
            (NotCarried, "a program is bound at its real path, without the links that lead there from PATH")
        }
        Kind::Secret(secret) if secret.logins().next().is_some() => {
            (NotCarried, "only the shim's gateway sends a secret, so the login is left out")
        }
        Kind::Secret(_) => (NotCarried, "only the shim's gateway sends a secret"),
        Kind::Signing(_) => (NotCarried, "only the shim signs for a sandbox"),
        Kind::Gpu(_) => (NotCarried, "no GPU is passed"),
        Kind::Files { actions, .. } if actions.contains(&FileAction::Socket) => {
            (NotCarried, "no socket is passed")
        }
        Kind::Directories { kept: true, .. } => (NotCarried, "it starts empty in each run"),
        Kind::Env(_) if !is_built_in => {
            (NotCarried, "a value may be a secret, so add it to `process.env` yourself")
        }
        Kind::Limit(Limit::Time(_)) => (PermitsMore, "a runtime has no time limit"),
        _ => return,
    };
    recorder.rule(rule, change, why);
}
