//! Turns the observed requests into the narrowest rules that cover them. Rules on repositories and registries
//! are preferred to rules on URLs, and those to rules on hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use aee_draft::Draft;
use aee_gateway::{Event, Seen};
use aee_plan::{Dial, LOCALHOST, Scope, Service, Verdict, quote};
use aee_registries::{Observed, ObservedRequest};
use base64::Engine;

use crate::BasePolicy;

/// More packages or paths than this are not listed one by one.
const MAX_PACKAGES: usize = 12;
const MAX_PATHS: usize = 3;
const MIN_TOKEN_BYTES: usize = 8;
/// A path segment of this many hexadecimal digits and dashes is taken for an ID.
const MIN_ID_BYTES: usize = 16;

/// The connections and requests that the command has made.
#[derive(Default)]
pub struct UsedNetwork {
    connections: BTreeSet<String>,
    /// The repositories and registries that were used, by action and URL.
    services: BTreeMap<(&'static str, String), ServiceUse>,
    /// For each registry's action, the hosts of its downloads.
    downloads: BTreeMap<&'static str, BTreeSet<String>>,
    /// The paths of the other HTTP requests, by site and method.
    paths: BTreeMap<(String, String), BTreeSet<Vec<String>>>,
    /// For each site that was sent a credential, the variable that holds it, if one does.
    credentials: BTreeMap<String, Option<String>>,
}

/// What was used of one repository or registry.
#[derive(Default)]
struct ServiceUse {
    site: String,
    /// The word that introduces `names` in a rule, such as `refs`.
    modifier: &'static str,
    /// The refs or packages, each in quotes.
    names: BTreeSet<String>,
    /// A version was downloaded that the registry does not list, and that `packages` would refuse.
    has_unlisted: bool,
}

/// Returns the network rules under which the command is observed. Of the host's loopback ports, only those in
/// use are opened, so that the command's own servers work on the others.
pub fn permissive_rules() -> String {
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let ports: BTreeSet<_> = sockets
        .filter(|socket| socket.state == procfs::net::TcpState::Listen)
        .map(|socket| socket.local_address.port())
        .collect();
    let all = r#""*:1-65535", "0.0.0.0/0:1-65535", "[::]/0:1-65535""#;
    let local = ports.iter().map(|port| format!("allow connect \"localhost:{port}\"\n"));
    format!("allow connect {all}\nallow connect udp {all}\n{}", String::from_iter(local))
}

impl UsedNetwork {
    pub fn note(&mut self, event: &Event<'_>) {
        match *event {
            Event::Decided(dial, Verdict::Allowed(_)) => {
                let is_localhost = |address: IpAddr| dial.name.is_none() && LOCALHOST.contains(&address);
                let named = match dial.address {
                    Some((address, _)) if is_localhost(address) => Dial { name: Some("localhost"), ..dial },
                    _ => dial,
                };
                let by_address = matches!((dial.name, dial.address), (Some(_), Some((_, Scope::Local))));
                self.connections.insert(named.to_string());
                if by_address {
                    self.connections.insert(Dial { name: None, ..dial }.to_string());
                }
            }
            Event::Seen(seen) => self.note_request(seen),
            _ => {}
        }
    }

    fn note_request(&mut self, seen @ Seen { method, site, path, headers, operations }: Seen<'_>) {
        let site = &with_localhost(site);
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(credential) =
            ["authorization", "x-api-key", "api-key", "private-token"].into_iter().find_map(header)
        {
            let known = self.credentials.entry(site.clone()).or_default();
            *known = known.take().or_else(|| variable_of(credential));
        }
        let git: Vec<_> = operations.iter().filter(|(service, ..)| service.is_git()).collect();
        for (service, repository, name) in &git {
            self.note_service(*service, site, with_localhost(repository), name.as_deref());
        }
        if git.is_empty()
            && self.note_download(Seen { site, ..seen }, header("user-agent").unwrap_or_default()).is_none()
        {
            self.paths
                .entry((site.clone(), method.to_owned()))
                .or_default()
                .insert(path.iter().map(|name| segment_pattern(name)).collect());
        }
    }

    /// Notes a package manager's request to a registry. Returns `None` if the request is not one.
    fn note_download(
        &mut self,
        Seen { method, site, path, headers, .. }: Seen<'_>,
        agent: &str,
    ) -> Option<()> {
        let client = agent.split(['/', ' ']).next()?.to_lowercase();
        let names: Vec<_> =
            path.iter().flat_map(|name| name.split('/')).filter(|name| !name.is_empty()).collect();
        let request = ObservedRequest {
            client: &client,
            is_read: matches!(method, "GET" | "HEAD"),
            path: &names,
            accept: headers.get("accept").and_then(|value| value.to_str().ok()).unwrap_or_default(),
        };
        let (kind, observed) =
            aee_registries::all().find_map(|(kind, registry)| Some((kind, registry.observe(&request)?)))?;
        let service = Service::Registry(kind);
        match observed {
            Observed::Chatter => {}
            Observed::Download => {
                _ = self.downloads.entry(service.action()).or_default().insert(site.to_owned())
            }
            Observed::Database(host) => {
                self.downloads.entry(service.action()).or_default().insert(format!("https://{host}"));
            }
            Observed::Package { base_length, name } => {
                let base =
                    names.iter().take(base_length).fold(site.to_owned(), |url, name| format!("{url}/{name}"));
                self.note_service(service, site, base, name.as_deref()).has_unlisted |=
                    aee_registries::registry(kind).is_unlisted(&request);
            }
        }
        Some(())
    }

    fn note_service(
        &mut self,
        service: Service,
        site: &str,
        url: String,
        name: Option<&str>,
    ) -> &mut ServiceUse {
        let new = || ServiceUse {
            site: site.to_owned(),
            modifier: service.row().names.unwrap_or_default(),
            ..ServiceUse::default()
        };
        let used = self.services.entry((service.action(), url)).or_insert_with(new);
        used.names.extend(name.map(quote));
        used
    }

    /// Adds the network rules to `draft`. Returns the variables that became secrets.
    pub fn write(&self, base_policy: &BasePolicy<'_>, draft: &mut Draft) -> BTreeSet<String> {
        let variable =
            |site: &str| self.credentials.get(site)?.clone().filter(|_| site.starts_with("https:"));
        let mut rules = Vec::new();
        let mut advice = Vec::new();
        for ((action, url), ServiceUse { site, modifier, names, has_unlisted }) in &self.services {
            let request = format!("{action} \"{url}\"");
            let is_allowed = if names.is_empty() {
                base_policy.allows(&request) || *modifier == "refs"
            } else {
                names.iter().all(|name| base_policy.allows(&format!("{request} {modifier} {name}")))
            };
            if is_allowed {
                continue;
            }
            let mut rule = format!("allow {request}{}", self.files_clause(action, site));
            if *has_unlisted || (names.len() > MAX_PACKAGES && *modifier != "refs") {
                advice.push(format!("{rule} locked \"./LOCKFILE\""));
            } else if !names.is_empty() {
                rule += &format!(" {modifier} {}", Vec::from_iter(names.iter().cloned()).join(", "));
            }
            rules.push((rule, variable(site)));
        }
        for ((site, method), paths) in &self.paths {
            let mut urls = urls(site, paths);
            urls.retain(|url| !base_policy.allows(&format!("http {method} {url}")));
            if !urls.is_empty() {
                rules.push((format!("allow http {method} {}", urls.join(", ")), variable(site)));
            }
        }
        let secrets: BTreeSet<_> = rules.iter().filter_map(|(_, variable)| variable.clone()).collect();
        for variable in &secrets {
            draft.rule(format!("secret {} = env {}", variable.to_lowercase(), quote(variable)));
        }
        for (rule, variable) in rules {
            draft.rule(
                rule + &variable.map(|name| format!(" with {}", name.to_lowercase())).unwrap_or_default(),
            );
        }
        for request in self.connections.iter().filter(|request| !base_policy.allows(request)) {
            draft.rule(format!("allow {request}"));
        }
        for line in advice {
            draft.offer(line, "narrower, if the project has a lockfile");
        }
        for site in self.credentials.keys().filter(|site| variable(site).is_none()) {
            draft.offer(
                "secret NAME = file \"PATH\"".to_owned(),
                &format!("{site} was sent a credential; add `with NAME` to its rules"),
            );
        }
        secrets
    }

    /// Returns the `files` clause for a registry's download hosts other than `site`, if it has any.
    fn files_clause(&self, action: &str, site: &str) -> String {
        let hosts = self.downloads.get(action).into_iter().flatten();
        let hosts: Vec<_> = hosts.filter(|host| *host != site).map(|host| quote(host)).collect();
        if hosts.is_empty() { String::new() } else { format!(" files {}", hosts.join(", ")) }
    }
}

/// Replaces a loopback address by `localhost`, since a rule on that name covers both addresses.
fn with_localhost(url: &str) -> String {
    url.replacen("://127.0.0.1:", "://localhost:", 1).replacen("://[::1]:", "://localhost:", 1)
}

/// Returns `*` for a path segment that is odd or looks like an ID, since it is likely to differ next time.
fn segment_pattern(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~@:+=,".contains(&byte));
    let is_id =
        name.len() >= MIN_ID_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    if is_plain && !is_id { name } else { "*" }.to_owned()
}

/// Returns quoted URLs that cover `paths`. Many paths with one first segment become a single wildcard.
fn urls(site: &str, paths: &BTreeSet<Vec<String>>) -> Vec<String> {
    let mut by_first = BTreeMap::<_, Vec<_>>::new();
    for path in paths {
        by_first.entry(path.first()).or_default().push(path);
    }
    let url = |path: &[String]| format!("\"{site}/{}\"", path.join("/"));
    let widen = |paths: Vec<&Vec<String>>| {
        let Some(first) = paths.first().filter(|_| paths.len() > MAX_PATHS) else {
            return paths.iter().map(|path| url(path)).collect();
        };
        let common = (0..)
            .zip(first.iter())
            .take_while(|(at, name)| paths.iter().all(|path| path.get(*at) == Some(name)));
        vec![url(&common.map(|(_, name)| name.clone()).chain(["**".to_owned()]).collect::<Vec<_>>())]
    };
    by_first.into_values().flat_map(widen).collect()
}

/// Returns the variable whose value is the token, or the password, in this header.
fn variable_of(header: &str) -> Option<String> {
    let token = header.split_whitespace().last()?;
    let basic = base64::engine::general_purpose::STANDARD
        .decode(token)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    let tokens: Vec<_> =
        [token].into_iter().chain(basic.iter().filter_map(|pair| Some(pair.split_once(':')?.1))).collect();
    let holds_it = |value: &str| value.len() >= MIN_TOKEN_BYTES && tokens.contains(&value);
    let holders = std::env::vars_os().filter(|(_, value)| value.to_str().is_some_and(holds_it));
    holders.filter_map(|(name, _)| name.into_string().ok()).min()
}
