//! Imports the network of Codex's sandbox: closed, open, or limited to the domains of its proxy.

use std::rc::Rc;

use super::CODEX;
use crate::import::agent::is_host;
use crate::import::document::{self, Merge, Node};
use crate::import::paths::Anchor;
use crate::import::{Import, Result, globs, malformed};

/// These keys say how the proxy is reached, which no command needs to know here.
const NEEDLESS_KEYS: [&str; 4] =
    ["proxy_url", "socks_url", "enable_socks5", "dangerously_allow_non_loopback_proxy"];
/// These keys open more than the domains.
const LOOSENING_KEYS: [&str; 4] = [
    "enable_socks5_udp",
    "allow_upstream_proxy",
    "dangerously_allow_all_unix_sockets",
    "allow_local_binding",
];

/// Imports the network. `opened_at` is the line by which a sandbox mode opens it.
pub fn read(top: &Node, profile: Option<&Node>, opened_at: Option<usize>, import: &mut Import) -> Result<()> {
    let own = profile.map_or(Ok(None), |profile| profile.detach("network"))?;
    let enabled = own.as_ref().map_or(Ok(None), |own| own.get("enabled"))?;
    let opened_at = match enabled {
        Some(enabled) => enabled.parse::<bool>("true or false")?.then_some(enabled.line),
        None => opened_at,
    };
    let (has_proxy, feature) = proxy_feature(top, import)?;
    let settings = match (&own, feature) {
        (Some(own), Some(feature)) => Some(document::merge(own, &feature, Merge::Replace)?),
        (own, feature) => feature.or(own.clone()),
    };
    let Some(line) = opened_at else {
        if let Some(settings) = settings.filter(|settings| settings.has_any(&["domains", "unix_sockets"])) {
            import.not_carried(settings.line, "these hosts and sockets, since the network is not enabled");
        }
        return Ok(());
    };
    import.draft.paragraph();
    let mut allows = 0;
    let mut only_reads = false;
    if let Some(settings) = &settings {
        only_reads = settings.optional_text("mode")? == Some("limited");
        allows = read_settings(settings, only_reads, import)?;
        import.report_unread(settings);
    }
    match (has_proxy, allows) {
        (true, _) => {}
        (false, 0) => {
            allow(line, "*", only_reads, import);
            import.not_carried(line, "UDP, bare addresses, and private networks and the host's own ports: only public names are opened");
        }
        (false, _) => import.not_carried(
            line,
            "other hosts: without `features.network_proxy` Codex lets them pass, and here the domains hold",
        ),
    }
    Ok(())
}

/// Returns whether the proxy that enforces domains is on, and its settings if it has any.
fn proxy_feature(top: &Node, import: &mut Import) -> Result<(bool, Option<Rc<Node>>)> {
    let Some(features) = top.detach("features")? else { return Ok((false, None)) };
    let feature = features.detach("network_proxy")?;
    if let Some((line, _)) = features.dismiss_rest()?.first() {
        import.permits_more(*line, "no rule is made from the other `features`, so one that is turned off is kept off only by Codex itself");
    }
    match feature {
        Some(table) if table.entries().is_ok() => Ok((table.flag("enabled")? == Some(true), Some(table))),
        Some(switch) => Ok((switch.parse("true or false")?, None)),
        None => Ok((false, None)),
    }
}

/// Imports the domains and sockets, and returns the number of domains that are allowed.
fn read_settings(settings: &Node, only_reads: bool, import: &mut Import) -> Result<usize> {
    let mut domains = Vec::new();
    for (host, verdict) in settings.table("domains")? {
        domains.push((verdict.line, host, is_allow(verdict)?));
    }
    // Older releases have two lists in place of that table.
    for (key, allows) in [("allowed_domains", true), ("denied_domains", false)] {
        domains.extend(settings.texts(key)?.into_iter().map(|(line, host)| (line, host, allows)));
    }
    for &(line, pattern, allows) in &domains {
        // `**.NAME` is the name itself and every name under it.
        let hosts = match pattern.strip_prefix("**.") {
            Some(name) => vec![name.to_owned(), format!("*.{name}")],
            None => vec![pattern.to_owned()],
        };
        for host in hosts {
            match allows {
                true => allow(line, &host, only_reads, import),
                false => CODEX.deny_host(line, &host, import),
            }
        }
    }
    for (socket, verdict) in settings.table("unix_sockets")? {
        let (line, anchor) = (verdict.line, Anchor::workspace("".as_ref()));
        if is_allow(verdict)?
            && let Some(path) = anchor.translate(line, &globs::literal(socket), false, import)
        {
            import.rule(line, format!("allow socket {path}"));
            import
                .permits_more(line, format!("{path} is opened on every system, and to every program inside"));
        }
    }
    if let Some(line) = settings.dismiss("mitm")? {
        import.permits_more(line, "`mitm`: requests are not held to its hooks, and get none of its headers; write `http` rules with a `secret`");
    }
    for key in NEEDLESS_KEYS.iter().chain(&["enabled"]) {
        settings.dismiss(key)?;
    }
    import.dismiss_keys(settings, &LOOSENING_KEYS)?;
    Ok(domains.iter().filter(|(_, _, allows)| *allows).count())
}

fn is_allow(verdict: &Node) -> Result<bool> {
    match verdict.text()? {
        "allow" => Ok(true),
        "deny" | "none" => Ok(false),
        other => malformed(verdict.line, format!("`{other}` is not allow or deny")),
    }
}

fn allow(line: usize, host: &str, only_reads: bool, import: &mut Import) {
    if only_reads && is_host(host) {
        let host = globs::host(host);
        import
            .rule(line, format!("allow http GET, HEAD, OPTIONS \"https://{host}/**\", \"http://{host}/**\""));
    } else {
        CODEX.allow_host(line, host, import);
    }
}
