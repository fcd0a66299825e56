//! Lowers `connect` and `listen` to the network table, and shows it with its eBPF maps.

use aee_lang::Targets;
use aee_plan::{ConnectRule, Effect, Endpoint, Labels, ListenRule, Maps, Origin, Plan, Ports, Protocol};
use serde_json::{Value, json};

pub fn connect(
    origin: Origin,
    effect: Effect,
    protocol: Protocol,
    targets: &Targets<aee_lang::Endpoint>,
    by: &[String],
) -> ConnectRule {
    let lower = |endpoints: &[aee_lang::Endpoint]| endpoints.iter().map(endpoint).collect();
    ConnectRule {
        origin,
        effect,
        protocol,
        endpoints: lower(&targets.list),
        except: lower(&targets.except),
        by: by.to_vec(),
    }
}

pub fn listen(origin: Origin, effect: Effect, targets: &Targets<aee_lang::Ports>) -> ListenRule {
    let lower = |list: &[aee_lang::Ports]| list.iter().map(|ports| Ports(ports.first, ports.last)).collect();
    ListenRule { origin, effect, ports: lower(&targets.list), except: lower(&targets.except) }
}

pub fn endpoint(endpoint: &aee_lang::Endpoint) -> Endpoint {
    Endpoint { host: endpoint.host.clone(), ports: Ports(endpoint.ports.first, endpoint.ports.last) }
}

/// Returns `network.json`. If the rules are too large for the eBPF maps, `maps` is null, and the plan can run
/// only through the gateway.
pub fn view(plan: &Plan) -> Value {
    let network = &plan.network;
    let mut view = json!({ "format": plan.format, "connect": network.connect, "listen": network.listen, "maps": Maps::new(&plan.holding(&Labels::new())).ok() });
    let more = [
        ("inspect", json!(network.inspect)),
        ("stdio", json!(network.stdio)),
        ("routes", json!(network.routes)),
        ("ask", if network.ask.is_empty() { json!([]) } else { json!(network.ask) }),
        (
            "label_sources",
            if network.label_sources.is_empty() { json!([]) } else { json!(network.label_sources) },
        ),
    ];
    let used = more.into_iter().filter(|(_, rules)| *rules != json!([]));
    if let Some(fields) = view.as_object_mut() {
        fields.extend(used.map(|(key, rules)| (key.to_owned(), rules)));
    }
    view
}
