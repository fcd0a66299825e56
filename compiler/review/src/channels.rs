//! Lists each way that data can leave a sandbox, who could receive it, and the rule that would narrow it.
//!
//! Only `allow` and `ask` rules are read, so a channel is listed even if a `deny` closes it.

use std::collections::HashMap;

use aee_compare::OpenGrant;
use aee_lang::{
    Code, Diagnostic, Effect, Endpoint, FileAction, Host, Kind, Name, Policy, Protocol, Rule, Segment,
    Service, Url, Web,
};

/// One way out of the sandbox: one target of a rule.
pub struct Channel<'a> {
    pub rule: &'a Rule,
    /// The target's index among the rule's.
    pub target: usize,
    /// Whether a stranger could collect what is sent.
    pub open: bool,
    /// The destination, as it is shown to people.
    pub to: String,
    /// What can be sent. It starts with "any " if the sender is free to choose it, and `is_wide` relies on
    /// that.
    pub carries: &'static str,
    /// Who can read what is sent.
    pub receiver: &'static str,
    /// Advice on how to narrow the channel, with the rule to write on a line of its own.
    pub narrower: Option<String>,
}

impl Channel<'_> {
    /// Whether the command can send any file through it while it runs. A writable path does not count, since
    /// a written file waits for someone to read it.
    pub fn is_wide(&self) -> bool {
        !self.is_file() && self.carries.starts_with("any ")
    }

    fn is_file(&self) -> bool {
        matches!(&self.rule.kind, Kind::Files { actions, .. } if actions.contains(&FileAction::Write))
    }

    /// Whether the sender can put text of its own in it, if only in the name of a package or a repository.
    pub fn carries_text(&self) -> bool {
        self.is_wide() || self.open || self.narrower.is_some()
    }

    /// Returns the host, MCP server, port or socket at its far end.
    pub fn name(&self) -> String {
        let name = match &self.rule.kind {
            Kind::Connect { endpoints, .. } => {
                endpoints.list.get(self.target).map(|end| end.host.to_string())
            }
            Kind::Web(web) => web.urls.list.get(self.target).map(|url| url.endpoint.host.to_string()),
            Kind::Route(route) => Some(route.to.endpoint.host.to_string()),
            Kind::Stdio(servers, _) => servers.get(self.target).cloned(),
            Kind::Listen(ports) => ports.list.get(self.target).map(ToString::to_string),
            _ => None,
        };
        name.unwrap_or_else(|| self.to.replace('"', ""))
    }
}

const OPERATOR: &str = "whoever runs the host";
const ANY_ACCOUNT: &str = "anyone with an account on the host";
const SSH_PORT: u16 = 22;
const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

/// Returns the policy's channels, in the order of its rules and their targets.
pub fn channels(policy: &Policy) -> impl Iterator<Item = Channel<'_>> {
    let allows = policy.rules.iter().filter(|rule| rule.effect == Effect::Allow);
    let all = allows.flat_map(|rule| {
        let local = |to: String, carries, receiver| Channel {
            rule,
            target: 0,
            open: false,
            to,
            carries,
            receiver,
            narrower: None,
        };
        let each: Vec<_> = match &rule.kind {
            Kind::Connect { protocol, endpoints } => {
                endpoints.list.iter().map(|end| connect_channel(rule, *protocol, end)).collect()
            }
            Kind::Web(web) => web.urls.list.iter().map(|url| inspected_channel(rule, web, url)).collect(),
            Kind::Route(route) => vec![local(route.to.address(), "any prompt", OPERATOR)],
            Kind::Stdio(servers, web) => {
                let (carries, receiver) = match web.verbs.contains(&"sampling") {
                    true => ("any prompt", "the model of the MCP client"),
                    false => ("any arguments and results", "the server and its client"),
                };
                servers
                    .iter()
                    .map(|server| local(format!("the MCP server {server}"), carries, receiver))
                    .collect()
            }
            Kind::Listen(ports) => {
                let each = ports.list.iter().map(|ports| format!("port {ports} of the host's loopback"));
                each.map(|to| local(to, "any bytes", "any program or web page on this machine")).collect()
            }
            Kind::Files { actions, paths } if actions.contains(&FileAction::Socket) => paths
                .list
                .iter()
                .map(|path| local(path.to_string(), "any bytes", "the service behind the socket"))
                .collect(),
            Kind::Files { actions, paths } if actions.contains(&FileAction::Write) => {
                let each = paths.list.iter().map(ToString::to_string);
                each.map(|path| local(path, "any file", "whoever later reads, syncs or pushes it")).collect()
            }
            _ => Vec::new(),
        };
        each.into_iter().enumerate().map(|(target, channel)| Channel { target, ..channel })
    });
    // Under `ask` nothing leaves unless someone lets it.
    let is_kept = |channel: &Channel<'_>| {
        !channel.is_file() || !["\"/dev/", "\"/proc"].iter().any(|top| channel.to.starts_with(top))
    };
    all.filter(is_kept).map(|channel| Channel { open: channel.open && !channel.rule.asks, ..channel })
}

/// Returns the channels of `policy` that are among its `open` grants, each with its grant.
pub fn still_open<'a, 'g>(policy: &'a Policy, open: &'g [OpenGrant]) -> Vec<(Channel<'a>, &'g OpenGrant)> {
    let key = |grant: &'g OpenGrant| {
        Some(((std::ptr::from_ref(policy.rules.get(grant.rule)?), grant.target), grant))
    };
    let grants = HashMap::<_, _>::from_iter(open.iter().filter_map(key));
    let with_grant = |channel: Channel<'a>| {
        let grant = *grants.get(&(std::ptr::from_ref(channel.rule), channel.target))?;
        Some((channel, grant))
    };
    channels(policy).filter_map(with_grant).collect()
}

/// Returns a warning for each statement that leaves a channel open and is not `trusted`.
pub fn warnings(policy: &Policy) -> Vec<Diagnostic> {
    let mut open: Vec<_> = channels(policy).filter(|channel| channel.open && !channel.rule.trusted).collect();
    open.sort_by_key(|channel| (channel.rule.origin.source, channel.rule.origin.span.start));
    open.dedup_by_key(|channel| &channel.rule.origin);
    let warn = |Channel { rule, to, receiver, narrower, .. }: Channel<'_>| {
        let message = format!("anything the agent can read can be sent to {to}, and collected by {receiver}");
        let help = format!("{}\nor add `trusted` to accept this", narrower.unwrap_or_default());
        Diagnostic::new(Code::OpenChannel, rule.origin.span.clone(), message, help)
            .in_source(rule.origin.source)
    };
    open.into_iter().map(warn).collect()
}

/// Returns the channel to one endpoint of a `connect` rule.
fn connect_channel<'a>(
    rule: &'a Rule,
    protocol: Protocol,
    Endpoint { host, ports }: &Endpoint,
) -> Channel<'a> {
    let to = format!("{host}:{ports}");
    let carries = "any bytes";
    let receiver = match host {
        Host::Name(_) => ANY_ACCOUNT,
        Host::Subdomains(_) | Host::Any => "whoever holds a name that matches",
        Host::Block(block) if !block.network().is_loopback() => "whatever listens there",
        _ => {
            return Channel {
                rule,
                target: 0,
                open: false,
                to,
                carries,
                receiver: "that service on this machine",
                narrower: None,
            };
        }
    };
    let site = if let Host::Name(name) = host { name } else { "HOST" };
    let origin = match (ports.first, ports.contains(HTTPS_PORT) || ports.contains(SSH_PORT)) {
        (_, true) => format!("https://{site}"),
        (HTTP_PORT, _) => format!("http://{site}"),
        (port, _) => format!("https://{site}:{port}"),
    };
    let narrower = match protocol {
        Protocol::Udp => "UDP is not inspected, so remove the rule if the work can do without it".to_owned(),
        Protocol::Tcp => format!(
            "if it speaks HTTP, name what is needed there instead, as in:\n  allow git fetch \"{origin}/OWNER/REPO\"\n  allow http GET \"{origin}/PATH/**\""
        ),
    };
    Channel { rule, target: 0, open: true, to, carries, receiver, narrower: Some(narrower) }
}

/// Returns the channel to one URL of a rule whose requests the gateway inspects.
fn inspected_channel<'a>(rule: &'a Rule, web: &Web, url: &Url) -> Channel<'a> {
    let carries = inspected_payload(web, url);
    let (open, (receiver, narrower)) = match open_receiver(web, url) {
        Some(stranger) => (true, stranger),
        None => (false, closed_receiver(web, url)),
    };
    Channel { rule, target: 0, open, to: url.to_string().replace('"', ""), carries, receiver, narrower }
}

/// Who can read what a channel carries, and any advice on how to narrow it.
type ReceiverAndAdvice = (&'static str, Option<String>);

/// Returns the rule's `with` modifier after a space, or an empty string if it has none.
fn with_modifier(web: &Web) -> String {
    let names = Vec::from_iter(web.secrets().map(String::as_str)).join(", ");
    if names.is_empty() { names } else { format!(" with {names}") }
}

/// Returns `advice`, and under it a rule with the action of `web` followed by `rest`.
fn suggestion(web: &Web, advice: &str, rest: &str) -> String {
    format!("{advice}:\n  allow {} {rest}", web.action())
}

/// Whether a registry rule lists its downloads, in a lockfile or by exact names.
fn is_pinned(web: &Web) -> bool {
    let exact =
        |names: &[Name]| names.iter().flat_map(|name| &name.0).all(|segment| segment.literal().is_some());
    !web.locked.is_empty() || web.names.as_ref().is_some_and(|names| exact(&names.list))
}

/// Whether a rule on Go modules fixes the host that starts each module's path.
fn names_hosts(web: &Web) -> bool {
    let has_host = |segment: &Segment| match segment {
        Segment::Name(glob) => {
            glob.literal().is_some() || glob.0.first().is_some_and(|start| start.contains('/'))
        }
        Segment::AnyDepth => false,
    };
    is_pinned(web)
        || web.names.as_ref().is_some_and(|names| names.list.iter().flat_map(|name| &name.0).all(has_host))
}

/// Whether an `s3` rule names each of its buckets in full. A stranger can make one that a wildcard matches.
fn names_buckets(web: &Web) -> bool {
    let has_bucket = |name: &Name| name.0.first().is_some_and(|bucket| bucket.literal().is_some());
    web.names.as_ref().is_some_and(|names| names.list.iter().all(has_bucket))
}

/// Describes what the sender is free to choose in a request that the rule allows.
fn inspected_payload(web: &Web, url: &Url) -> &'static str {
    match web.service {
        Service::Http if web.admits_body() => "any body, query and headers",
        Service::Http => "any query and headers",
        Service::GitPush => "any commit",
        Service::GitFetch if url.is_literal() => "object IDs",
        Service::GitFetch => "object IDs, and a repository's name",
        Service::Graphql | Service::Mcp => "any arguments",
        Service::A2a => "any message",
        Service::Model => "any prompt",
        Service::S3 if web.admits_body() => "any object",
        Service::S3 => "any key and headers",
        Service::Registry(kind) if is_pinned(web) => {
            let names_database = web.locked.is_empty() && !web.files.is_empty();
            kind.row().database_payload.filter(|_| names_database).unwrap_or(kind.row().pinned_payload)
        }
        Service::Registry(_) => "a package's name and version",
    }
}

/// Returns the stranger who could collect what is sent to `url`, if there is one.
fn open_receiver(web: &Web, url: &Url) -> Option<ReceiverAndAdvice> {
    let with = with_modifier(web);
    let has_wild_start =
        url.has_wild_host() || url.path.first().is_some_and(|first| first.literal().is_none());
    let (receiver, advice) = match web.service {
        Service::Http | Service::GitPush if has_wild_start => {
            let receiver =
                if url.has_wild_host() { "whoever holds a name that matches" } else { ANY_ACCOUNT };
            let origin = url.origin().replace("//*", "//NAME");
            let path = if web.service == Service::Http { "PATH/**" } else { "OWNER/REPO" };
            let rest = format!("\"{origin}/{path}\"{with}");
            (receiver, suggestion(web, "name the host and the start of the path", &rest))
        }
        Service::Mcp | Service::A2a | Service::Model if url.has_wild_host() => {
            ("whoever holds a name that matches", "name the host in full".to_owned())
        }
        Service::Registry(kind) if kind.row().asks_named_host && !names_hosts(web) => {
            let rest = format!("{url} locked \"./{}\"{with}", kind.row().usual_lockfile);
            (
                "whoever holds the host in a module's path, which the proxy asks for it",
                suggestion(web, "pin the downloads, or name their hosts in `packages`", &rest),
            )
        }
        Service::S3 if !names_buckets(web) => {
            let rest = format!("{url} objects \"BUCKET/**\"{with}");
            ("whoever owns a bucket there", suggestion(web, "name each bucket in full", &rest))
        }
        Service::A2a if web.verbs.contains(&"webhook") => (
            "whoever holds the webhook's URL",
            format!("poll for results instead:\n  allow a2a send, read {url}{with}"),
        ),
        Service::Http | Service::GitPush | Service::Model | Service::S3
            if web.admits_body() && web.with.is_none() =>
        {
            let rest = format!("{} with NAME", url.to_string().replacen("http://", "https://", 1));
            (
                "anyone whose own credential is sent with it",
                suggestion(web, "declare a `secret`, so that no other credential passes", &rest),
            )
        }
        Service::Graphql if web.verbs.contains(&"mutation") && web.when.is_none() => {
            let fields = web.names.as_ref().and_then(|names| names.list.first());
            let fields = fields.map_or_else(|| "\"createPullRequest\"".to_owned(), ToString::to_string);
            let rest = format!("{url} fields {fields}{with} when {{ args.input.repositoryId == \"ID\" }}");
            (
                "the owner of whatever it names",
                format!("pin what the mutation acts on:\n  allow graphql mutation {rest}"),
            )
        }
        _ => return None,
    };
    Some((receiver, Some(advice)))
}

/// Returns who receives what is sent to `url`, for a channel that is not open to strangers.
fn closed_receiver(web: &Web, url: &Url) -> ReceiverAndAdvice {
    let origin = url.origin();
    let with = with_modifier(web);
    let advise = |advice: &str, rest: Option<String>| rest.map(|rest| suggestion(web, advice, &rest));
    match web.service {
        Service::Graphql if web.verbs.contains(&"mutation") => {
            ("whoever can read what the condition admits", None)
        }
        Service::GitPush => {
            let refs = web.names.is_none().then(|| format!("{url} refs \"refs/heads/agent/**\"{with}"));
            ("whoever can read the repository", advise("keep it off other branches", refs))
        }
        Service::Http if web.admits_body() => {
            let test = web.when.is_none().then(|| format!("{url}{with} when {{ body.NAME == \"VALUE\" }}"));
            ("whoever the secret's account can send to there", advise("pin where it goes", test))
        }
        Service::Http => {
            let page = (!url.is_literal()).then(|| format!("\"{origin}/PAGE\"{with}"));
            (OPERATOR, advise("name each page", page))
        }
        Service::GitFetch => {
            let one = (!url.is_literal()).then(|| format!("\"{origin}/OWNER/REPO\"{with}"));
            (OPERATOR, advise("name each repository", one))
        }
        Service::Graphql => {
            let fields = web.names.is_none().then(|| format!("{url} fields \"FIELD\"{with}"));
            (OPERATOR, advise("name the fields", fields))
        }
        Service::Mcp => ("whoever runs the server, and whoever its tools can send to", None),
        Service::A2a => ("whoever runs the agent, and whoever it can be told to send to", None),
        Service::Model => (OPERATOR, None),
        Service::S3 => ("whoever can read the bucket or its logs", None),
        Service::Registry(kind) if !is_pinned(web) => {
            let file = kind.row().usual_lockfile;
            let receiver = "whoever runs the registry, and a package's owner by its download counts";
            let files = web.files.iter().map(ToString::to_string).reduce(|all, one| format!("{all}, {one}"));
            let files = files.map_or_else(String::new, |files| format!(" files {files}"));
            let rest = format!("{url}{files} locked \"./{file}\"{with}");
            (receiver, Some(suggestion(web, "pin the downloads", &rest)))
        }
        Service::Registry(_) => ("whoever runs the registry", None),
    }
}
