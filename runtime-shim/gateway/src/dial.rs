//! Decides a connection, finds the addresses that may be dialled for it, and dials them.
//!
//! The addresses that are dialled are the ones that were checked: nothing is resolved twice.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use aee_plan::{Caller, Dial, LOCALHOST, Protocol, Scope, Table, Verdict};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::event::Event;
use crate::location::Site;
use crate::question::Question;
use crate::rules::{DENIED_BY_RELOAD, NetworkRules};
use crate::{labels, lock};

/// One address has this long to answer before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// The host and port that the sandbox asked to connect to.
pub struct DialTarget {
    pub protocol: Protocol,
    /// The name that was looked up, or `None` if the sandbox dialled a real address.
    pub name: Option<String>,
    pub dialled: SocketAddr,
    /// The program that dialled, where a rule asks for that and it could be identified.
    pub caller: Option<Caller>,
    /// The connection is the gateway's own, and carries requests that were each allowed and recorded.
    pub inspected: bool,
    pub standing: Standing,
    pub history: Mutex<ConnectionHistory>,
}

/// Says what the rules made of a connection when it arrived.
#[derive(Clone, PartialEq)]
pub enum Standing {
    /// A rule names its host and port.
    Named,
    /// No rule does. It is read only so that its requests can be explained, or asked about.
    Unnamed,
    /// It has been denied, and each request on it gets this message.
    Denied(String),
}

/// What a target's connections have done so far. Reloaded rules must allow all of it, or they are closed.
#[derive(Default)]
pub struct ConnectionHistory {
    pub addresses: HashSet<IpAddr>,
    /// The TLS server name that the client sent. It matters where the client dialled an address.
    pub server_name: Option<String>,
    /// The client has sent a request that could be read.
    pub has_request: bool,
    approved: bool,
}

impl DialTarget {
    pub fn new(protocol: Protocol, dialled: SocketAddr, rules: &NetworkRules) -> Self {
        let dialled = SocketAddr::new(dialled.ip().to_canonical(), dialled.port());
        let name = rules.names.lock().ok().and_then(|names| names.name(dialled.ip()));
        Self {
            protocol,
            name,
            dialled,
            caller: None,
            inspected: false,
            standing: Standing::Named,
            history: Mutex::default(),
        }
    }

    /// Returns the target of the gateway's own connections to `site`.
    pub fn inspected(site: &Site) -> Self {
        let dialled = SocketAddr::new(site.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), site.port);
        Self {
            protocol: Protocol::Tcp,
            name: site.dial().name.map(str::to_owned),
            dialled,
            caller: None,
            inspected: true,
            standing: Standing::Named,
            history: Mutex::default(),
        }
    }

    /// Returns the connection in the form that the rules are asked about.
    pub fn dial(&self) -> Dial<'_> {
        let address = self.name.is_none().then(|| (self.dialled.ip(), Scope::of(self.dialled.ip(), false)));
        Dial {
            protocol: self.protocol,
            port: self.dialled.port(),
            name: self.name.as_deref(),
            address,
            caller: self.caller.as_ref(),
        }
    }

    /// Returns the same for one of its name's addresses.
    fn dial_at(&self, address: &SocketAddr) -> Dial<'_> {
        Dial { address: Some((address.ip(), Scope::of(address.ip(), false))), ..self.dial() }
    }

    /// Decides the connection, records the verdict, and returns the addresses that may be dialled.
    ///
    /// A refusal is `PermissionDenied`. The list is empty only where the name is allowed, has no address
    /// here, and `proxied` says that a proxy will resolve it.
    pub async fn admit(&self, rules: &NetworkRules, proxied: bool) -> io::Result<Vec<SocketAddr>> {
        let addresses = self.decide_and_resolve(rules, proxied).await?;
        if !self.gain_labels(&addresses, rules).await? {
            return Ok(addresses);
        }
        let newer = rules.newer();
        let rules = newer.as_deref().unwrap_or(rules);
        let dial = self.dial();
        let stays_open = |dial| self.is_allowed_without_asking(dial, rules);
        let at = |address| self.dial_at(address);
        if stays_open(dial) && addresses.iter().map(at).all(stays_open) {
            return Ok(addresses);
        }
        // The new rules word the denial, or ask. The name may now resolve to an address that gives another label.
        let addresses = self.decide_and_resolve(rules, proxied).await?;
        self.gain_labels(&addresses, rules).await.map(|_| addresses)
    }

    /// Has the sandbox gain each label that a connection to one of `addresses` gives. Returns whether there was any.
    async fn gain_labels(&self, addresses: &[SocketAddr], rules: &NetworkRules) -> io::Result<bool> {
        let dial = self.dial();
        let at = |address| self.dial_at(address);
        let mut has_gained = false;
        while let Some(source) = ([dial].into_iter().chain(addresses.iter().map(at)))
            .find_map(|dial| rules.new_sources_for(dial, addresses.is_empty()).pop())
        {
            if let Err(why) = labels::await_gain(rules.supervisor.labeller(), source, dial.to_string()).await
            {
                rules.supervisor.record(&Event::Refused(dial, &why.to_string()));
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
            }
            has_gained = true;
        }
        Ok(has_gained)
    }

    async fn decide_and_resolve(&self, rules: &NetworkRules, proxied: bool) -> io::Result<Vec<SocketAddr>> {
        let dial = self.dial();
        let port = self.dialled.port();
        let table = if self.inspected { &rules.inspected_table } else { &rules.connect_table };
        let is_denied_by_reload =
            |dial| rules.newer().is_some_and(|newer| !self.is_allowed_without_asking(dial, &newer));
        let record = |dial, verdict: Verdict<'_>| {
            if verdict.is_allowed() && is_denied_by_reload(dial) {
                rules.supervisor.record(&Event::Refused(dial, DENIED_BY_RELOAD));
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, DENIED_BY_RELOAD));
            }
            let recorded = (self.inspected && verdict.is_allowed())
                || rules.supervisor.record(&Event::Decided(dial, verdict));
            let refused = || {
                io::Error::new(io::ErrorKind::PermissionDenied, "the policy denies the address of its host")
            };
            (recorded && verdict.is_allowed()).then_some(()).ok_or_else(refused)
        };
        let verdict = table.decide(dial);
        if rules.supervisor.is_rehearsal() {
            return record(dial, verdict).and(Err(io::Error::other("nothing is sent in a rehearsal")));
        }
        let verdict = self.wait_for_approval(dial, verdict, rules).await?;
        let Some(name) = dial.name.filter(|_| verdict.is_allowed() && !is_denied_by_reload(dial)) else {
            // A service on the host's localhost may listen on either address.
            let other_loopbacks = LOCALHOST
                .into_iter()
                .filter(|loopback| LOCALHOST.contains(&self.dialled.ip()) && *loopback != self.dialled.ip());
            let other_loopbacks = other_loopbacks.filter(|loopback| {
                let loopback = Dial { address: Some((*loopback, Scope::Local)), ..dial };
                self.is_allowed_without_asking(loopback, rules) && !is_denied_by_reload(loopback)
            });
            return record(dial, verdict).map(|()| {
                [self.dialled]
                    .into_iter()
                    .chain(other_loopbacks.map(|loopback| (loopback, port).into()))
                    .collect()
            });
        };
        // Whoever approves a connection has seen its name.
        if let Some(chosen) = table.chosen_part(dial).filter(|_| rules.ask_rule_for(dial).is_none())
            && let Err(why) = rules.chosen_names.admit(dial, chosen, rules)
        {
            rules.supervisor.record(&Event::Refused(dial, &why.to_string()));
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        if let Ok(mut names) = rules.names.lock() {
            names.pin(name);
        }
        let resolved = match resolve(name, port).await {
            Ok(resolved) => resolved,
            Err(_) if proxied => {
                check_unresolved(dial, table, rules)?;
                return record(dial, verdict).map(|()| Vec::new());
            }
            Err(error) => return record(dial, verdict).and(Err(error)),
        };
        let each = resolved.into_iter().map(|address| Dial { address: Some(address), ..dial });
        let (allowed, refused): (Vec<_>, Vec<_>) =
            each.map(|dial| (dial, table.decide(dial))).partition(|(_, verdict)| verdict.is_allowed());
        // A proxy resolves the name again and may pick any of its addresses, so one refusal is enough.
        let &(dial, verdict) = refused
            .first()
            .filter(|_| proxied)
            .or(allowed.first())
            .or(refused.first())
            .ok_or(io::ErrorKind::NotFound)?;
        let needing_approval =
            allowed.iter().map(|(dial, _)| *dial).find(|dial| rules.ask_rule_for(*dial).is_some());
        record(dial, self.wait_for_approval(needing_approval.unwrap_or(dial), verdict, rules).await?)?;
        let current = allowed.iter().filter(|(dial, _)| !is_denied_by_reload(*dial));
        Ok(current.filter_map(|(dial, _)| Some((dial.address?.0, port).into())).collect())
    }

    /// Waits for approval if an `ask` rule holds `dial`, and then returns that rule as the one that allows
    /// it.
    async fn wait_for_approval<'a>(
        &self,
        dial: Dial<'_>,
        verdict: Verdict<'a>,
        rules: &'a NetworkRules,
    ) -> io::Result<Verdict<'a>> {
        let Some(rule) = rules.ask_rule_for(dial).filter(|_| verdict.is_allowed()) else {
            return Ok(verdict);
        };
        let each_request_was_asked = self.inspected && rules.ask_rule_for(self.dial()).is_some();
        if !each_request_was_asked && !lock(&self.history).approved {
            let question = Question::new(dial.to_string(), rule);
            let supervisor = &rules.supervisor;
            if let Err(why) = supervisor.approvals().wait(question, |event| supervisor.record(event)).await {
                let why = why.to_string();
                supervisor.record(&Event::Unapproved(dial, rule, &why));
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
            }
            lock(&self.history).approved = true;
        }
        Ok(Verdict::Allowed(rule))
    }

    /// Whether `rules`, which replace the ones that decided it, allow the connections made to this target.
    pub fn is_admitted(&self, rules: &NetworkRules) -> bool {
        let dial = self.dial();
        let host_addresses = interface_addresses().unwrap_or_default();
        let at = |address| Dial {
            address: Some((address, Scope::of(address, host_addresses.contains(&address)))),
            ..dial
        };
        let addresses = lock(&self.history).addresses.clone();
        [dial]
            .into_iter()
            .chain(addresses.into_iter().map(at))
            .all(|dial| self.is_allowed_without_asking(dial, rules))
    }

    /// Whether the rules allow `dial`, and need no approval for it that has not been given.
    fn is_allowed_without_asking(&self, dial: Dial<'_>, rules: &NetworkRules) -> bool {
        let table = if self.inspected { &rules.inspected_table } else { &rules.connect_table };
        let each_request_is_asked = self.inspected && rules.ask_rule_for(self.dial()).is_some();
        table.decide(dial).is_allowed()
            && (rules.ask_rule_for(dial).is_none() || each_request_is_asked || lock(&self.history).approved)
    }
}

/// Decides the connection, and makes it.
pub async fn dial(target: &DialTarget, rules: &NetworkRules) -> io::Result<TcpStream> {
    let tunnel = rules.proxy.tunnel(target.name.as_deref(), target.dialled);
    let addresses = target.admit(rules, tunnel.is_some()).await?;
    let connecting = async {
        match tunnel {
            Some(tunnel) => tunnel.open().await,
            None => connect(addresses).await.inspect(|stream| {
                lock(&target.history).addresses.extend(stream.peer_addr().map(|peer| peer.ip()));
            }),
        }
    };
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await??;
    if rules.newer().is_some_and(|newer| !target.is_admitted(&newer)) {
        rules.supervisor.record(&Event::Refused(target.dial(), DENIED_BY_RELOAD));
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, DENIED_BY_RELOAD));
    }
    Ok(stream)
}

/// Connects to the first of `addresses` that answers.
async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    if let [only] = addresses[..] {
        return TcpStream::connect(only).await;
    }
    let mut waiting = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut failure = io::ErrorKind::NotFound.into();
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => return Ok(stream),
            Ok(Some(Ok(Err(error)))) => failure = error,
            Ok(None) => return Err(failure),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

/// Checks a name whose address only the proxy will learn. The connection is refused if a rule on addresses
/// could apply to it.
fn check_unresolved(dial: Dial<'_>, table: &Table, rules: &NetworkRules) -> io::Result<()> {
    let supervisor = &rules.supervisor;
    let address_rules = [table, &rules.ask_table].into_iter().filter_map(|table| table.needing_address(dial));
    let unenforced = match address_rules.min_by_key(|rule| rule.optional) {
        Some(rule) if !rule.optional && !supervisor.is_best_effort() => {
            let why = format!(
                "only the proxy can resolve that name, so its address cannot be checked against {rule}; to go on unchecked, mark that rule `optional`"
            );
            supervisor.record(&Event::Refused(dial, &why));
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        Some(rule) => rule.rule.clone(),
        None if table.names_exactly(dial) => return Ok(()),
        None => "the check that keeps a wildcard from private addresses".to_owned(),
    };
    supervisor
        .record(&Event::Notice(format!("unenforced: {unenforced}: only the proxy can resolve some names")));
    Ok(())
}

/// Whether the policy, and not the host, has stopped a connection.
pub fn is_denial(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

/// Records why a connection that was allowed could not be made. A denial has been recorded already.
pub fn report_unreachable(error: &io::Error, target: &DialTarget, rules: &NetworkRules) {
    if !is_denial(error) {
        rules.supervisor.record(&Event::Unreachable(target.dial(), error));
    }
}

async fn resolve(name: &str, port: u16) -> io::Result<Vec<(IpAddr, Scope)>> {
    // The lookup has a thread of its own, so the two overlap.
    let (resolved, host_addresses) =
        tokio::try_join!(biased; tokio::net::lookup_host((name, port)), async { interface_addresses() })?;
    Ok(resolved
        .map(|found| found.ip().to_canonical())
        .map(|address| (address, Scope::of(address, host_addresses.contains(&address))))
        .collect())
}

fn interface_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
}
