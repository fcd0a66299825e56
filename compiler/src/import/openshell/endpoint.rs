//! Imports OpenShell's endpoints: their hosts and ports, and whether their requests are inspected.
//!
//! An endpoint that is not inspected becomes `allow connect`. The others go to `requests`.

use std::net::IpAddr;

use super::requests::{self, EndpointScope};
use crate::import::document::Node;
use crate::import::{Import, Result, comma_list, globs, malformed};

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
/// These keys are not imported. Each loosens or tunes inspection, or binds a credential that a `secret` must
/// declare instead.
const IGNORED_KEYS: [&str; 12] = [
    "allow_encoded_slash",
    "credential_binding",
    "request_body_credential_rewrite",
    "allow_uninspected_credentials",
    "credential_signing",
    "signing_service",
    "signing_region",
    "persisted_queries",
    "graphql_persisted_queries",
    "graphql_max_body_bytes",
    "mcp",
    "json_rpc",
];

/// Imports the endpoints of one network policy. `by` is as in [`EndpointScope::by`].
pub fn read_all(endpoints: &[&Node], by: Option<&str>, import: &mut Import) -> Result<()> {
    if let Some(endpoint) =
        endpoints.iter().find(|endpoint| endpoints.len() > 1 && endpoint.has_any(&["path"]))
    {
        import.permits_more(endpoint.line, "where the paths of two endpoints overlap, the rules of both apply, and not only the more specific one's");
    }
    for endpoint in endpoints {
        read(endpoint, by, import)?;
    }
    Ok(())
}

fn read(endpoint: &Node, by: Option<&str>, import: &mut Import) -> Result<()> {
    let listed = endpoint.get("port")?.into_iter().chain(endpoint.list("ports")?);
    let ports = listed
        .map(|port| port.parse::<std::num::NonZeroU16>("a port from 1 to 65535"))
        .collect::<Result<Vec<_>>>()?;
    if ports.is_empty() {
        return malformed(endpoint.line, "`port` is missing here");
    }
    let hosts = hosts(endpoint, import)?;
    let line = endpoint.line;
    let protocol = &endpoint.optional_text("protocol")?.unwrap_or_default().to_ascii_lowercase();
    let tls = endpoint.optional_text("tls")?;
    let is_enforced = endpoint.optional_text("enforcement")? == Some("enforce");
    let is_open = endpoint.list("rules")?.is_empty()
        && endpoint.list("deny_rules")?.is_empty()
        && endpoint.optional_text("access")?.is_none_or(|access| access == "full");
    if protocol == "tcp" || (protocol.is_empty() && is_open) {
        let targets =
            hosts.iter().flat_map(|host| ports.iter().map(move |port| format!("\"{host}:{port}\"")));
        if let Some(by) = by.filter(|_| !hosts.is_empty()) {
            import.rule(line, comma_list("allow connect ", targets) + by);
        }
    } else {
        if protocol.is_empty() || !is_enforced {
            let lacking = if protocol.is_empty() { "`protocol`" } else { "`enforcement: enforce`" };
            import.not_carried(line, format!("other requests to {}: with no {lacking} OpenShell lets them pass, and here the rules hold", hosts.join(", ")));
        }
        let origins = hosts
            .iter()
            .flat_map(|host| ports.iter().map(move |port| (host, port.get())))
            .flat_map(|at| match at {
                (host, HTTPS_PORT) => vec![format!("https://{host}")],
                (host, HTTP_PORT) => vec![format!("http://{host}")],
                (host, port) if tls.is_some() => vec![format!("https://{host}:{port}")],
                (host, port) => vec![format!("https://{host}:{port}"), format!("http://{host}:{port}")],
            });
        let site = EndpointScope { origins: origins.collect(), scope: endpoint.optional_text("path")?, by };
        requests::read(endpoint, protocol, &site, import)?;
    }
    if let Some(line) = endpoint.dismiss("websocket_credential_rewrite")? {
        import.not_carried(line, "`websocket_credential_rewrite`: no credential is put into a WebSocket's messages, so a client that logs in that way needs the real one");
    }
    for key in IGNORED_KEYS {
        let note = if key.ends_with("bytes") || ["mcp", "json_rpc"].contains(&key) {
            Import::permits_more
        } else {
            Import::not_carried
        };
        if let Some(line) = endpoint.dismiss(key)? {
            note(import, line, format!("`{key}`"));
        }
    }
    Ok(())
}

/// Returns the endpoint's hosts, ready to be put in quotes. Without a `host`, they are its `allowed_ips`.
fn hosts(endpoint: &Node, import: &mut Import) -> Result<Vec<String>> {
    let blocks = endpoint.texts("allowed_ips")?;
    let line = endpoint.line;
    let Some(host) = endpoint.optional_text("host")?.filter(|host| !host.is_empty()) else {
        if blocks.is_empty() {
            return malformed(line, "`host` is missing here");
        }
        import.not_carried(line, "names that resolve into `allowed_ips`, and inspected rules on a block: only its addresses are opened");
        let is_usable = |block: &&str| !is_never_reached(block.split('/').next().unwrap_or(block));
        return Ok(blocks.into_iter().map(|(_, block)| block).filter(is_usable).map(globs::host).collect());
    };
    if let Some((line, _)) = blocks.first() {
        import.permits_more(
            *line,
            format!("`allowed_ips`: {host} may resolve to any address that its rule reaches"),
        );
    }
    if host.contains(['/', '@', '?', '#']) {
        return malformed(line, format!("`{host}` is not a host"));
    } else if ["*", "**"].contains(&host) {
        import.permits_more(line, format!("{host} is every name"));
        return Ok(vec!["*".to_owned()]);
    } else if is_never_reached(host) {
        import.not_carried(line, format!("{host}, which OpenShell never reaches outside the sandbox"));
        return Ok(Vec::new());
    }
    if host.starts_with("*.") {
        import.permits_more(line, format!("{host} covers every depth of subdomain, and in OpenShell one"));
    }
    Ok(vec![globs::host(host.strip_prefix('*').filter(|rest| rest.starts_with("*.")).unwrap_or(host))])
}

/// Whether `host` is loopback, link-local or unspecified, which OpenShell never connects to.
fn is_never_reached(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse().map(|address: IpAddr| address.to_canonical()) {
        Ok(IpAddr::V4(v4)) => v4.is_loopback() || v4.is_link_local() || v4.is_unspecified(),
        Ok(IpAddr::V6(v6)) => v6.is_loopback() || v6.is_unicast_link_local() || v6.is_unspecified(),
        Err(_) => host.trim_end_matches('.').eq_ignore_ascii_case("localhost"),
    }
}
