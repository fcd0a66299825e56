//! Imports the settings of srt, and of Fence, whose format grew from srt's.
//!
//! The two differ in whether `allowRead` beats `denyRead`. A file is taken for Fence's if it has a key that
//! only Fence has.

use aee_lang::Glob;
use aee_plan::quote;

use super::document::Node;
use super::fence::{self, Template};
use super::{Import, Result, comma_list, globs, malformed};
use aee_draft::is_valid;

/// Both tools keep these files from being written at any depth, and `std.protect` does so only at the top.
const PROTECTED: [&str; 8] = [
    ".bashrc",
    ".bash_profile",
    ".zshrc",
    ".zprofile",
    ".profile",
    ".gitconfig",
    ".gitmodules",
    ".ripgreprc",
];
/// These keys are not imported. Each loosens the source's sandbox, or tunes how it is built.
const IGNORED_KEYS: [&str; 14] = [
    "ignoreViolations",
    "enableWeakerNestedSandbox",
    "enableWeakerNetworkIsolation",
    "allowAppleEvents",
    "ripgrep",
    "mandatoryDenySearchDepth",
    "seccomp",
    "bwrapPath",
    "socatPath",
    "javaAgentJarPath",
    "windows",
    "macos",
    "git",
    "devices",
];

pub fn read(top: &Node, import: &mut Import) -> Result<()> {
    if top.has_any(&["sandbox", "permissions"]) && !top.has_any(&["network", "filesystem"]) {
        return malformed(top.line, "these look like Claude Code's settings; give --from claude");
    }
    if !top.has_any(&["network", "filesystem", "command", "extends"]) {
        return malformed(top.line, "expected the settings of srt or Fence, with `network` or `filesystem`");
    }
    let (files, network) = (top.get("filesystem")?, top.get("network")?);
    let is_fence = top.has_any(&["extends", "command", "ssh", "devices", "macos", "forceNewSession"])
        || files.is_some_and(|files| {
            files.has_any(&["defaultDenyRead", "strictDenyRead", "allowExecute", "wslInterop"])
        })
        || network.is_some_and(|network| network.has_any(&["allowLocalOutbound", "allowLocalOutboundPorts"]));
    import.draft.rule("use std.base".to_owned());
    import.draft.rule("use std.protect".to_owned());
    import.draft.list("deny write", PROTECTED.map(|name| format!("\"./*/**/{name}\"")));
    import.permits_more(
        top.line,
        "editors' and agents' settings can be written inside dependency directories, such as vendor",
    );
    import
        .not_carried(top.line, "the caller's variables: `std.base` passes a few, and `allow env` names more");

    let template = Template::of(top)?;
    if let Some(template) = &template {
        template.write(import);
    }
    read_files(top, files, is_fence, template.is_some(), import)?;
    if let Some(network) = network {
        read_network(network, import)?;
    }
    if let Some(credentials) = top.get("credentials")? {
        import.draft.paragraph();
        for (line, path) in read_credentials(credentials, import)? {
            if let Some(path) = quoted_path(line, path, true, import) {
                import.rule(line, format!("deny read {path}"));
            }
        }
    }
    if let Some(commands) = top.get("command")? {
        fence::read_commands(commands, import)?;
    }
    if let Some(line) = top.dismiss("ssh")? {
        import.permits_more(line, "`ssh`: no rule sees what is run over SSH");
    }
    import.dismiss_keys(top, &IGNORED_KEYS)?;
    // A sandbox always has a session and terminals of its own.
    for key in ["$schema", "allowPty", "forceNewSession"] {
        top.dismiss(key)?;
    }
    Ok(())
}

/// Translates a path, and returns it in quotes. If an allow would have to grant more than its source, this
/// records the loss and returns `None`.
fn quoted_path(line: usize, written: &str, denies: bool, import: &mut Import) -> Option<String> {
    let plain = ["$HOME", "${HOME}"].iter().find_map(|home| written.strip_prefix(home).filter(|_| denies));
    let anchored = match plain {
        Some(rest) => format!("~{rest}"),
        None if ["", ".", "~"].contains(&written.split('/').next().unwrap_or_default()) => written.to_owned(),
        None => format!("./{written}"),
    };
    let translated = globs::path(
        anchored.strip_suffix("/**").filter(|rest| !rest.is_empty()).unwrap_or(&anchored),
        denies,
    );
    if translated.is_wider {
        let outcome = if denies { format!("denied as {}", translated.text) } else { "left out".to_owned() };
        import.not_carried(line, format!("only `*` and `**` are wildcards, so {written} is {outcome}"));
    }
    (denies || !translated.is_wider).then(|| format!("\"{}\"", translated.text))
}

/// Whether an allowed path surely lies inside a denied one. In srt the more specific of the two wins.
fn is_inside(allowed: &str, denied: &str) -> bool {
    let [allowed, denied] = [allowed, denied]
        .map(|path| path.trim_matches('"').trim_end_matches('/').split('/').collect::<Vec<_>>());
    let matches =
        |pattern: &&str, name: &&str| Glob(pattern.split('*').map(str::to_owned).collect()).matches(name);
    match (denied.as_slice(), allowed.as_slice()) {
        ([""] | ["", "home" | "Users"], ["." | "~", ..]) | (["~"], [".", ..]) => true,
        ([.., "**", pattern], [.., name]) => pattern != name && matches(pattern, name),
        _ => {
            denied != allowed
                && denied.len() <= allowed.len()
                && denied.iter().zip(&allowed).all(|(a, b)| matches(a, b) && *a != "**")
        }
    }
}

fn read_files(
    top: &Node,
    files: Option<&Node>,
    is_fence: bool,
    has_template: bool,
    import: &mut Import,
) -> Result<()> {
    let flag = |key| files.map_or(Ok(None), |files| files.flag(key)).map(|set| set == Some(true));
    // What a template denies is not known, so only what is named can be read.
    let is_closed = flag("defaultDenyRead")? || has_template;
    let is_strict = flag("strictDenyRead")?;
    let line = files.map_or(top.line, |files| files.line);
    import.draft.paragraph();
    if is_strict {
        import.permits_more(line, "`strictDenyRead`: `use std.base` still gives system programs");
    } else if !is_closed {
        import.draft.comment(
            "The source can read whatever it does not deny. Name what is needed instead, if you can.",
        );
        import.rule(line, "allow exec \"/\", \"~\", \".\"".to_owned());
    }
    let Some(files) = files else { return Ok(()) };
    let mut paths = |key, denies| -> Result<Vec<_>> {
        Ok(files
            .texts(key)?
            .into_iter()
            .filter_map(|(line, text)| Some((line, quoted_path(line, text, denies, import)?)))
            .collect())
    };
    let (readable, runnable, writable) =
        (paths("allowRead", false)?, paths("allowExecute", false)?, paths("allowWrite", false)?);
    let (unreadable, unwritable) = (paths("denyRead", true)?, paths("denyWrite", true)?);
    for (line, path) in readable.iter().chain(&runnable).filter(|_| is_closed || is_strict) {
        import.rule(*line, format!("allow exec {path}"));
    }
    if let Some((line, _)) = writable.first() {
        import.not_carried(*line, "writing the settings that `std.protect` guards, such as .envrc and ~/.claude.json; lift one with: use std.protect except \"PATH\"");
    }
    for (line, path) in &writable {
        import.rule(*line, format!("allow write, exec {path}"));
    }
    import.draft.paragraph();
    for (line, denied) in unreadable {
        let reopened = || readable.iter().chain(&writable).map(|(_, path)| path).filter(|_| !is_fence);
        let spared =
            reopened().filter(|path| is_inside(path, &denied) && is_valid(&format!("allow read {path}")));
        let spared = comma_list(" except ", spared.cloned().collect::<std::collections::BTreeSet<_>>());
        if let Some(other) = reopened()
            .find(|path| path.starts_with("\".") && !denied.starts_with("\".") && !spared.contains(*path))
        {
            import.not_carried(
                line,
                format!("if {other} lies inside {denied}, it is denied too; `except` lets it back in"),
            );
        }
        if !spared.is_empty() {
            import.permits_more(
                line,
                format!(
                    "if this file is Fence's, where `denyRead` beats `allowRead`: {denied} is denied{spared}"
                ),
            );
        }
        import.rule(line, format!("deny read {denied}{spared}"));
    }
    for (line, path) in unwritable {
        import.rule(line, format!("deny write {path}"));
    }
    import.dismiss_keys(files, &["allowGitConfig", "disabled", "wslInterop"])
}

fn read_network(network: &Node, import: &mut Import) -> Result<()> {
    import.draft.paragraph();
    for (line, host) in network.texts("allowedDomains")? {
        import.rule(line, format!("allow connect \"{}\"", globs::host_and_ports(host)));
    }
    let reasons = network.get("deniedDomainReasons")?.map(Node::entries).transpose()?;
    let reasons: std::collections::HashMap<_, _> = reasons.into_iter().flatten().collect();
    for (line, host) in [network.texts("deniedDomains")?, network.texts("deniedResolvedAddresses")?].concat()
    {
        let because = reasons
            .get(host)
            .map(|reason| reason.text())
            .transpose()?
            .map(|reason| format!(" because {}", quote(reason)));
        let rule = format!("deny connect \"{}\"", globs::host(host));
        let because = because.unwrap_or_default();
        import.rule(line, Some(rule.clone() + &because).filter(|whole| is_valid(whole)).unwrap_or(rule));
    }
    import.dismiss_keys(network, &["strictAllowlist"])?;
    read_local_network(network, import)
}

/// Imports what `network` says about loopback, Unix sockets and proxies. Claude Code has the same keys.
pub fn read_local_network(network: &Node, import: &mut Import) -> Result<()> {
    let binds = network.flag("allowLocalBinding")? == Some(true);
    let ports = network.list("allowLocalOutboundPorts")?;
    let reaches_host = network.flag("allowLocalOutbound")?;
    for port in ports.iter().filter(|_| reaches_host.unwrap_or(binds)) {
        import.rule(port.line, format!("allow connect \"localhost:{}\"", port.parse::<u16>("a port")?));
    }
    if let Some(line) = network.dismiss("allowLocalOutbound")?.filter(|_| ports.is_empty()) {
        import.not_carried(line, "`allowLocalOutbound` names no port; for each of the host's, add: allow connect \"localhost:PORT\"");
    }
    if let Some(line) = network.dismiss("allowLocalBinding")? {
        import.not_carried(line, "`allowLocalBinding`: a server inside needs no rule, and the host reaches it only with: allow listen PORT");
    }
    for (line, socket) in network.texts("allowUnixSockets")? {
        if let Some(path) = quoted_path(line, socket, false, import) {
            import.rule(line, format!("allow socket {path}"));
        }
        import.permits_more(
            line,
            format!("{socket} is opened, as the source does on macOS and does not on Linux"),
        );
    }
    let ignored = [
        "allowAllUnixSockets",
        "allowMachLookup",
        "tlsTerminate",
        "parentProxy",
        "upstreamProxy",
        "defaultAction",
    ];
    import.dismiss_keys(network, &ignored)?;
    for key in ["httpProxyPort", "socksProxyPort", "mitmProxy"] {
        if let Some(line) = network.dismiss(key)? {
            import.permits_more(line, format!("`{key}`: whatever that proxy refuses now passes"));
        }
    }
    Ok(())
}

/// Denies the variables that `credentials` lists, and returns its files for the caller to deny.
pub fn read_credentials<'a>(credentials: &'a Node, import: &mut Import) -> Result<Vec<(usize, &'a str)>> {
    let mut files = Vec::new();
    for (list, key) in [("files", "path"), ("envVars", "name")] {
        for entry in credentials.list(list)? {
            let line = entry.line;
            let target = entry.require(key)?.text()?;
            if list == "files" {
                files.push((line, target));
            } else {
                import.rule(line, format!("deny env {}", quote(target)));
            }
            if entry.optional_text("mode")? == Some("mask") {
                import.not_carried(
                    line,
                    format!(
                        "the mask on {target}, which is denied instead; a `secret` and `with` do that job"
                    ),
                );
                // Visiting the mask's other keys marks them as read, so that they are not reported as unknown.
                for _ in entry.entries()? {}
            }
        }
    }
    import.dismiss_keys(credentials, &["allowPlaintextInject", "awsPairs", "sigv4"])?;
    Ok(files)
}
