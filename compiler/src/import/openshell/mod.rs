//! Imports OpenShell's policies, and NemoClaw's policies and presets.
//!
//! Their paths are those of a container image, and the result applies them to this host.

mod endpoint;
mod requests;

use std::path::Path;

use aee_plan::quote;

use super::document::Node;
use super::{Import, Result, comma_list, malformed};

/// `std.base` gives the sandbox its own copy of each of these directories.
const PRIVATE_DIRECTORIES: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/proc"];

pub fn read(top: &Node, import: &mut Import) -> Result<()> {
    if !top.has_any(&["version", "preset", "filesystem_policy", "network_policies"]) {
        return malformed(top.line, "expected an OpenShell policy, with `version` and `network_policies`");
    }
    if let Some(version) = top.get("version")?
        && version.parse::<u32>("the number 1")? != 1
    {
        return malformed(version.line, "only version 1 of OpenShell's policies is known");
    }
    let files = top.get("filesystem_policy")?;
    if top.dismiss("preset")?.is_some() && files.is_none() {
        import
            .draft
            .comment("A preset holds only network rules: `use` it from a policy, or give it as a second -p.");
    } else {
        read_files(top.line, files, import)?;
    }
    if let Some(line) = top.dismiss("landlock")? {
        import.not_carried(
            line,
            "`landlock`: a rule that the host cannot enforce stops the launch, unless it is `optional`",
        );
    }
    if let Some(line) = top.dismiss("process")? {
        import.permits_more(line, "`process`: the command runs as whoever starts the shim, with no capabilities, and not as that user and group");
    }
    if let Some(line) = top.dismiss("network_middlewares")? {
        import.permits_more(line, "`network_middlewares`: whatever they refuse or redact now passes");
    }
    if let Some(line) = top.dismiss("inference")? {
        import.not_carried(line, "`inference`; `allow model` and `route model` do that job");
    }

    let mut has_programs = false;
    for (name, policy) in top.get("network_policies")?.map(Node::entries).transpose()?.into_iter().flatten() {
        import.section(policy.optional_text("name")?.unwrap_or(name));
        let by = by_modifier(name, policy, import)?;
        if by.as_ref().is_some_and(|by| !by.is_empty()) && !std::mem::replace(&mut has_programs, true) {
            import.not_carried(policy.line, "a binary's children and scripts: `by` matches the executable that connects, so name the interpreter");
            import.permits_more(policy.line, "a binary's hash is not pinned");
        }
        endpoint::read_all(&policy.list("endpoints")?, by.as_deref(), import)?;
    }
    Ok(())
}

fn read_files(line: usize, files: Option<&Node>, import: &mut Import) -> Result<()> {
    let paths = |key| -> Result<Vec<_>> {
        let each = files.map_or(Ok(Vec::new()), |files| files.texts(key))?.into_iter();
        each.map(|(line, path)| {
            if path.starts_with('/') { Ok((line, path)) } else { malformed(line, "a path starts with /") }
        })
        .collect()
    };
    let readable = paths("read_only")?;
    let writable = paths("read_write")?;
    let line = files.map_or(line, |files| files.line);
    import.draft.rule("use std.base".to_owned());
    import.permits_more(line, "`use std.base` gives system programs, a terminal, a private /tmp and home, and the usual variables, whether listed or not");
    if !(readable.is_empty() && writable.is_empty()) {
        import.permits_more(line, "these paths were an image's, and are now this host's; remove those, such as /etc, that `std.base` makes needless");
    }
    import.draft.paragraph();
    if files.map_or(Ok(Some(true)), |files| files.flag("include_workdir"))? == Some(true) {
        import.rule(line, "allow write, exec \".\"".to_owned());
    }
    let is_inside =
        |path: &str, other: &str| Path::new(path).starts_with(other) && Path::new(path) != Path::new(other);
    for (paths, writes) in [(&readable, false), (&writable, true)] {
        for &(line, path) in paths {
            if PRIVATE_DIRECTORIES.iter().any(|own| Path::new(path) == Path::new(own))
                || is_inside(path, "/proc")
            {
                import.not_carried(line, format!("the host's {path}: the sandbox has its own"));
                continue;
            }
            let actions = match (writes, is_inside(path, "/dev") || Path::new(path).starts_with("/sys")) {
                (true, true) => "write",
                (true, false) => "write, exec",
                (false, true) => "read",
                (false, false) => "exec",
            };
            import.rule(line, format!("allow {actions} {}", quote(path)));
        }
    }
    for &(line, path) in
        readable.iter().filter(|(_, path)| writable.iter().any(|(_, above)| is_inside(path, above)))
    {
        let spared =
            writable.iter().filter(|(_, below)| is_inside(below, path)).map(|(_, below)| quote(below));
        import.rule(line, format!("deny write {}{}", quote(path), comma_list(" except ", spared)));
        import.not_carried(
            line,
            format!("writing to {path}, which OpenShell allows by the writable path above it"),
        );
    }
    Ok(())
}

/// Returns the `by` modifier for a network policy's rules, which is empty if any program may use them.
/// Returns `None` if none of its programs can be named.
fn by_modifier(name: &str, policy: &Node, import: &mut Import) -> Result<Option<String>> {
    if policy.get("binaries")?.is_none() {
        import.permits_more(
            policy.line,
            format!("{name} lists no binaries, so any program may use it; newer OpenShell releases let none"),
        );
        return Ok(Some(String::new()));
    }
    let mut exact = Vec::new();
    let mut patterns = Vec::new();
    for binary in policy.list("binaries")? {
        let path = binary.text().or_else(|_| binary.require("path")?.text())?;
        if path.contains(['*', '?', '[', '{']) {
            patterns.push((binary.line, path));
        } else {
            exact.push((binary.line, path));
        }
    }
    if patterns.iter().any(|(_, path)| ["/**", "**"].contains(path)) {
        return Ok(Some(String::new()));
    }
    for (line, path) in patterns {
        import.not_carried(line, format!("the binaries {path}: `by` takes no pattern, so add each"));
    }
    if exact.is_empty() {
        import.draft.comment("No binary of this policy could be named, so it allows nothing.");
        import.not_carried(
            policy.line,
            format!("the endpoints of {name}, since no binary is left to use them"),
        );
    }
    Ok((!exact.is_empty()).then(|| comma_list(" by ", exact.iter().map(|(_, path)| quote(path)))))
}
