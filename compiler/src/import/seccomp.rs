//! Imports Docker's and the OCI's seccomp profiles, as they apply to a process that has no capabilities.
//!
//! What the profile refuses is written as a `deny`, so that it holds whatever the policy is joined with.

use std::collections::{BTreeMap, BTreeSet};

use aee_lang::syscalls::{self, Syscall};
use aee_plan::Architecture;

use super::document::Node;
use super::{Import, Result, comma_list, malformed};

/// The oldest Linux that aee runs on.
const OLDEST_KERNEL: [u32; 2] = [5, 13];
const EPERM: u64 = 1;
const SYSCALL_ARGUMENTS: u8 = 6;
/// Unknown system calls are listed this many to a line.
const NAMES_PER_LOSS: usize = 20;

/// The conditions under which the profile allows a call, and those under which it refuses it. An empty string
/// is a condition that always holds.
#[derive(Default)]
struct CallConditions {
    allowed: BTreeSet<String>,
    refused: BTreeSet<String>,
}

pub fn read(top: &Node, architecture: Architecture, import: &mut Import) -> Result<()> {
    let profile = match top.get("linux")? {
        Some(linux) => {
            for (node, kept) in [(top, "linux"), (linux, "seccomp")] {
                let keys: Vec<_> = node.entries()?.map(|(key, _)| key).filter(|key| *key != kept).collect();
                for key in keys {
                    node.dismiss(key)?;
                }
            }
            import.permits_more(
                top.line,
                "of this runtime configuration only `linux.seccomp` is read, and not its limits or mounts",
            );
            linux.require("seccomp")?
        }
        None => top,
    };
    let allows_by_default = action_allows(profile.require("defaultAction")?, None, import)?;
    let default_errno = profile.get("defaultErrnoRet")?.map(|errno| errno.parse("a number")).transpose()?;
    if let Some(errno) = default_errno.filter(|errno: &u64| *errno != EPERM) {
        import
            .not_carried(profile.line, format!("a denied call fails with EPERM, and not with error {errno}"));
    }
    profile.dismiss("defaultErrno")?;
    for key in ["archMap", "architectures"] {
        let message = "other architectures' conventions: a call in one ends the process";
        if let Some(line) = profile.dismiss(key)? {
            import.not_carried(line, message);
        }
    }
    import.dismiss_keys(profile, &["flags", "listenerPath", "listenerMetadata"])?;

    let mut calls = BTreeMap::<Syscall, CallConditions>::new();
    for entry in profile.list("syscalls")? {
        read_entry(entry, architecture, &mut calls, import)?;
    }
    import.use_base(profile.line);
    write(&calls, allows_by_default, import);
    Ok(())
}

/// Whether a seccomp action lets the call through. An action that aee lacks is recorded as a loss.
fn action_allows(node: &Node, names: Option<&str>, import: &mut Import) -> Result<bool> {
    let word = node.text()?;
    let names = names.unwrap_or("the default");
    let (allows, instead) = match word.strip_prefix("SCMP_ACT_") {
        Some("ALLOW") => return Ok(true),
        Some("ERRNO") => return Ok(false),
        Some("LOG") => (true, "is allowed, and not logged"),
        Some("KILL" | "KILL_THREAD" | "KILL_PROCESS" | "TRAP" | "TRACE" | "NOTIFY") => {
            (false, "fails with EPERM instead")
        }
        _ => return malformed(node.line, format!("`{word}` is not a seccomp action")),
    };
    import.not_carried(node.line, format!("{word} for {names}: such a call {instead}"));
    Ok(allows)
}

fn read_entry(
    entry: &Node,
    architecture: Architecture,
    calls: &mut BTreeMap<Syscall, CallConditions>,
    import: &mut Import,
) -> Result<()> {
    let mut names = entry.texts("names")?;
    names.extend(entry.optional_text("name")?.filter(|name| !name.is_empty()).map(|name| (entry.line, name)));
    if !entry.has_any(&["names", "name"]) {
        return malformed(entry.line, "`names` is missing here");
    }
    let listed = comma_list("", names.iter().map(|(_, name)| (*name).to_owned()));
    let allows = action_allows(entry.require("action")?, Some(&listed), import)?;
    let errno: Option<u64> = entry.get("errnoRet")?.map(|errno| errno.parse("a number")).transpose()?;
    entry.dismiss("comment").and(entry.dismiss("errno"))?;
    let tests = entry.list("args")?.into_iter().map(ArgumentTest::read).collect::<Result<Vec<_>>>()?;
    if let Some(Exclusion { reason }) = exclusion(entry, architecture, allows)? {
        if let Some(why) = reason {
            import.not_carried(entry.line, format!("{listed}: allowed only {why}"));
        }
        return Ok(());
    }
    if let Some(errno) = errno.filter(|errno| *errno != EPERM && !allows && listed != "clone3") {
        import.not_carried(entry.line, format!("{listed}: denied with EPERM, and not with error {errno}"));
    }
    // Runtimes take several tests of one argument as alternatives.
    let distinct: BTreeSet<_> = tests.iter().map(|test| test.index).collect();
    let separator = if distinct.len() < tests.len() { " || " } else { " && " };
    let mut unknown = Vec::new();
    for (line, name) in names {
        let Some(call) = Syscall::named(name) else {
            if allows {
                unknown.push(name.to_owned());
            }
            continue;
        };
        let known = calls.entry(call).or_default();
        let condition = tests
            .iter()
            .map(|test| test.spell(call))
            .collect::<Option<Vec<_>>>()
            .map(|all| all.join(separator));
        match (condition, allows) {
            (Some(condition), true) => drop(known.allowed.insert(condition)),
            (Some(condition), false) => drop(known.refused.insert(condition)),
            (None, _) => {
                if !allows {
                    known.refused.insert(String::new());
                }
                import
                    .not_carried(line, format!("{name}: its condition tests more bits than the kernel reads"))
            }
        }
    }
    let message = "not system calls of x86-64 or aarch64 that aee knows, so they fail";
    for some in unknown.chunks(NAMES_PER_LOSS) {
        import.not_carried(entry.line, format!("{}: {message}", some.join(", ")));
    }
    Ok(())
}

/// Why an entry of the profile does not apply to a sandbox.
struct Exclusion {
    /// The reason, if it is worth reporting as a loss.
    reason: Option<String>,
}

/// Returns `Some` if the entry's `includes` or `excludes` leave a sandbox out.
fn exclusion(entry: &Node, architecture: Architecture, allows: bool) -> Result<Option<Exclusion>> {
    let architecture_names: &[_] =
        if architecture == Architecture::X86_64 { &["amd64", "x86_64"] } else { &["arm64", "aarch64"] };
    let mut reasons = Vec::new();
    for (key, includes) in [("includes", true), ("excludes", false)] {
        let Some(filter) = entry.get(key)? else { continue };
        let (arches, capabilities) = (filter.texts("arches")?, filter.texts("caps")?);
        if !arches.is_empty() && arches.iter().any(|(_, name)| architecture_names.contains(name)) != includes
        {
            reasons.push(None);
        }
        if includes && !capabilities.is_empty() {
            let needed = comma_list("with ", capabilities.iter().map(|(_, name)| (*name).to_owned()));
            reasons.push(allows.then(|| format!("{needed}, and a sandbox has no capabilities")));
        }
        if let Some(version) = filter.optional_text("minKernel")? {
            let is_met =
                version.split('.').map(|part| part.parse().unwrap_or(u32::MAX)).take(2).le(OLDEST_KERNEL);
            // Where that depends on the host, an allow is left out and a deny is kept.
            if is_met && !includes {
                reasons.push(None);
            } else if !is_met && allows {
                reasons.push(Some(format!("on some kernels, by minKernel {version}")));
            }
        }
    }
    // `None` sorts first, so one exclusion that is not worth reporting silences the others.
    Ok(reasons.into_iter().min().map(|reason| Exclusion { reason }))
}

/// One comparison of a system call's argument.
struct ArgumentTest {
    index: u8,
    operator: &'static str,
    mask: Option<u64>,
    value: u64,
}

impl ArgumentTest {
    fn read(node: &Node) -> Result<Self> {
        let number = |key| node.get(key)?.map_or(Ok(0), |value| value.parse::<u64>("a whole number"));
        let index = number("index")?;
        let value = number("value")?;
        let second = number("valueTwo")?;
        let operation = node.require("op")?;
        let Ok(index @ 0..SYSCALL_ARGUMENTS) = u8::try_from(index) else {
            return malformed(node.line, "an argument's `index` is from 0 to 5");
        };
        let operator = match operation.text()?.strip_prefix("SCMP_CMP_") {
            Some("MASKED_EQ") => {
                return Ok(Self { index, operator: "==", mask: Some(value), value: second & value });
            }
            Some("EQ") => "==",
            Some("NE") => "!=",
            Some("LT") => "<",
            Some("LE") => "<=",
            Some("GT") => ">",
            Some("GE") => ">=",
            _ => return malformed(operation.line, format!("`{}` is not a comparison", operation.text()?)),
        };
        Ok(Self { index, operator, mask: None, value })
    }

    /// Writes the test as a condition. Returns `None` if the value does not fit the argument.
    fn spell(&self, call: Syscall) -> Option<String> {
        let width = if call.is_wide(self.index) { u64::MAX } else { u32::MAX.into() };
        let number = |number: u64| if number < 256 { number.to_string() } else { format!("{number:#x}") };
        let mask = self.mask.map(|mask| format!(" & {}", number(mask & width))).unwrap_or_default();
        (self.value <= width)
            .then(|| format!("arg{}{mask} {} {}", self.index, self.operator, number(self.value)))
    }
}

/// Writes the rules, by group wherever that is shorter than naming each call.
fn write(calls: &BTreeMap<Syscall, CallConditions>, allows_by_default: bool, import: &mut Import) {
    let mut always = BTreeSet::new();
    let mut never = BTreeSet::new();
    let mut conditional = Vec::new();
    let nothing = CallConditions::default();
    let either = |conditions: &BTreeSet<String>| conditions.iter().cloned().collect::<Vec<_>>().join(" || ");
    for call in Syscall::all() {
        let CallConditions { allowed, refused } = calls.get(&call).unwrap_or(&nothing);
        let name = call.name;
        if refused.contains("") || (allowed.is_empty() && !allows_by_default) {
            never.insert(call);
            continue;
        } else if allows_by_default || allowed.contains("") {
            always.insert(call);
        } else {
            conditional.push(format!("allow syscall {name} when {{ {} }}", either(allowed)));
            conditional.push(format!("deny syscall {name} when {{ !({}) }}", either(allowed)));
        }
        if !refused.is_empty() {
            conditional.push(format!("deny syscall {name} when {{ {} }}", either(refused)));
        }
    }
    for (comment, start, chosen) in
        [("What the profile allows.", "allow syscall", always), ("What it refuses.", "deny syscall", never)]
    {
        import.section(comment);
        for group in syscalls::group_names() {
            let (inside, outside): (Vec<_>, Vec<_>) =
                syscalls::group(group).into_iter().flatten().partition(|call| chosen.contains(call));
            let names = |calls: Vec<Syscall>| calls.into_iter().map(|call| call.name.to_owned());
            match outside.len() {
                0 => import.draft.rule(format!("{start} {group}")),
                fewer if fewer < inside.len() => {
                    import.draft.list(&format!("{start} {group} except"), names(outside))
                }
                _ => import.draft.list(start, names(inside)),
            }
        }
    }
    import.draft.paragraph();
    for rule in conditional {
        import.rule(1, rule);
    }
}
