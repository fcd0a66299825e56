//! Lowers `connect` and `listen` to the network table.

use aee_lang::Targets;
use aee_plan::{ConnectRule, Effect, Endpoint, Host, ListenRule, Origin, Ports, Protocol};

pub fn connect(
    origin: Origin,
    effect: Effect,
    protocol: aee_lang::Protocol,
    targets: &Targets<aee_lang::Endpoint>,
) -> ConnectRule {
    let protocol = if protocol == aee_lang::Protocol::Tcp { Protocol::Tcp } else { Protocol::Udp };
    let lower = |endpoints: &[aee_lang::Endpoint]| endpoints.iter().map(endpoint).collect();
    ConnectRule { origin, effect, protocol, endpoints: lower(&targets.list), except: lower(&targets.except) }
}

pub fn listen(origin: Origin, effect: Effect, targets: &Targets<aee_lang::Ports>) -> ListenRule {
    let lower = |list: &[aee_lang::Ports]| list.iter().map(|ports| Ports(ports.first, ports.last)).collect();
    ListenRule { origin, effect, ports: lower(&targets.list), except: lower(&targets.except) }
}

fn endpoint(endpoint: &aee_lang::Endpoint) -> Endpoint {
    let host = match &endpoint.host {
        aee_lang::Host::Name(name) => Host::Name(name.clone()),
        aee_lang::Host::Subdomains(parent) => Host::Subdomains(parent.clone()),
        aee_lang::Host::Any => Host::Any,
        aee_lang::Host::Localhost => Host::Localhost,
        aee_lang::Host::Block(block) => Host::Block(*block),
    };
    Endpoint { host, ports: Ports(endpoint.ports.first, endpoint.ports.last) }
}
