//! Writes the network rules as Cedar: one policy a rule, with the same verdicts as the table.
//!
//! Every optional attribute is guarded by `has`, so no policy can fail to
//! evaluate. That matters because Cedar skips a `forbid` that fails.

mod web;

pub(crate) use self::web::compile;
use aee_plan::{
    CONNECT_COVERS, CedarPolicy, ConnectRule, Effect, Endpoint, Host, ListenRule, Network, Origin, Ports,
};

const SCHEMA: &str = r#"namespace Aee {
  entity Sandbox;
  entity Network;

  // A connection to a name is asked twice: with the name alone, before it is resolved,
  // and then with each address that it resolved to.
  action connect appliesTo {
    principal: Sandbox,
    resource: Network,
    context: {
      protocol: String,       // "tcp" or "udp"
      port: Long,
      name?: String,          // lower case, no final dot; absent for localhost
      address?: ipaddr,       // never IPv4-mapped
      scope?: String,         // of the address: "public", "private" or "local"
      address_allowed?: Bool, // an address rule allows that address and port
    }
  };

  action listen appliesTo {
    principal: Sandbox,
    resource: Network,
    context: { port: Long }
  };
}
"#;

/// Returns `policy.cedarschema`. It leaves out the actions and attributes that the plan does not use.
pub fn schema(network: &Network) -> String {
    let mut schema = SCHEMA.to_owned();
    if network.connect.iter().any(|rule| !rule.by.is_empty()) {
        let by = "      port: Long,\n      by?: Set<String>,       // the `by` entries that name the program, if it is known\n";
        schema = schema.replacen("      port: Long,\n", by, 1);
    }
    let inspected: Vec<_> = network.inspect.iter().chain(&network.stdio).collect();
    if !inspected.is_empty() {
        schema.insert_str(schema.len() - "}\n".len(), &web::schema(&inspected));
    }
    let connections =
        network.connect.iter().map(|rule| &rule.origin).chain(network.listen.iter().map(|rule| &rule.origin));
    if connections.chain(inspected.iter().map(|rule| &rule.origin)).any(|origin| !origin.after.is_empty()) {
        const LABELS: &str = "labels: Set<String>,";
        schema = schema
            .replacen(
                "      port: Long,\n",
                &format!("      port: Long,\n      {LABELS}    // those that the sandbox holds\n"),
                1,
            )
            .replacen("{ port: Long }", &format!("{{ {LABELS} port: Long }}"), 1)
            .replacen("type Request = {\n", &format!("type Request = {{\n    {LABELS}\n"), 1);
    }
    schema
}

/// Returns `policy.cedar`, in which each policy has an `@id` that gives its position.
pub fn policies(network: &Network) -> String {
    let mut all: Vec<_> = network.connect.iter().map(connect).collect();
    all.extend(network.listen.iter().map(listen));
    all.extend(network.inspect.iter().chain(&network.stdio).map(|rule| rule.cedar.clone()));
    if !network.inspect.is_empty() {
        all.push(CONNECT_COVERS.to_owned().into());
    }
    // Cedar has no third verdict, so an `ask` is a `forbid`: a reader that cannot ask denies the request.
    let inspected = network.ask.inspect.iter().chain(&network.ask.stdio).map(|rule| rule.cedar.clone());
    for policy in network.ask.connect.iter().map(connect).chain(inspected) {
        all.push(CedarPolicy { annotations: format!("@ask\n{}", policy.annotations), ..policy });
    }
    all.iter().enumerate().map(|(index, policy)| format!("@id(\"rule{index}\")\n{policy}\n")).collect()
}

fn connect(rule: &ConnectRule) -> CedarPolicy {
    let target = |endpoint: &Endpoint| match rule.effect {
        Effect::Allow => format!("{} && {}", endpoint_test(endpoint), grant_test(&endpoint.host)),
        Effect::Deny => endpoint_test(endpoint),
    };
    let targets: Vec<_> = rule.endpoints.iter().map(target).collect();
    let programs = rule.by.iter().map(|program| string_literal(program)).collect::<Vec<_>>().join(", ");
    let by = match rule.effect {
        _ if rule.by.is_empty() => String::new(),
        Effect::Allow => format!(" && context has by && context.by.containsAny([{programs}])"),
        Effect::Deny => {
            format!(" && (if context has by then context.by.containsAny([{programs}]) else true)")
        }
    };
    let when = format!("context.protocol == \"{}\" && {}{by}", rule.protocol.name(), any(&targets));
    policy(
        &rule.origin,
        rule.effect,
        "== Aee::Action::\"connect\"",
        &when,
        &rule.except.iter().map(endpoint_test).collect::<Vec<_>>(),
    )
}

fn listen(rule: &ListenRule) -> CedarPolicy {
    let each = |list: &[Ports]| list.iter().copied().map(ports).collect::<Vec<_>>();
    policy(
        &rule.origin,
        rule.effect,
        "== Aee::Action::\"listen\"",
        &any(&each(&rule.ports)),
        &each(&rule.except),
    )
}

/// Returns a `permit` or a `forbid` that applies if `when` holds and none of `except` does.
fn policy(origin: &Origin, effect: Effect, action: &str, when: &str, except: &[String]) -> CedarPolicy {
    let because = origin
        .because
        .as_ref()
        .map_or_else(String::new, |reason| format!("@because({})\n", string_literal(reason)));
    let effect = if effect == Effect::Allow { "permit" } else { "forbid" };
    let unless = if except.is_empty() { String::new() } else { format!("\nunless {{ {} }}", any(except)) };
    let labels = Vec::from_iter(origin.after.iter().map(|label| string_literal(label))).join(", ");
    let after = match labels.is_empty() {
        true => labels,
        false => format!("\nwhen {{ context.labels.containsAll([{labels}]) }}"),
    };
    let scope = format!("principal, action {action}, resource");
    CedarPolicy {
        annotations: format!("@rule({})\n{because}", string_literal(&origin.rule)),
        statement: format!("{effect} ({scope}){after}\nwhen {{ {when} }}{unless};\n"),
    }
}

fn any(tests: &[String]) -> String {
    balanced_tree(tests, "||", "false")
}

fn all(tests: &[String]) -> String {
    balanced_tree(tests, "&&", "true")
}

/// Joins `tests` as a balanced tree, because Cedar's validator and evaluator recurse once for each level.
fn balanced_tree(tests: &[String], operator: &str, empty: &str) -> String {
    match tests {
        [] => empty.to_owned(),
        [only] => format!("({only})"),
        _ => {
            let (left, right) = tests.split_at(tests.len() / 2);
            format!(
                "({} {operator}\n  {})",
                balanced_tree(left, operator, empty),
                balanced_tree(right, operator, empty)
            )
        }
    }
}

/// Returns the test of whether `endpoint` names the request's peer and port.
fn endpoint_test(endpoint: &Endpoint) -> String {
    let address = |test: &str| format!(" && context has address && {test}");
    let host = match &endpoint.host {
        Host::Any => String::new(),
        Host::Name(name) => format!(" && context has name && context.name == {}", string_literal(name)),
        Host::Subdomains(parent) => {
            format!(" && context has name && context.name like {}", string_literal(&format!("*.{parent}")))
        }
        Host::Localhost => address(r#"[ip("127.0.0.1"), ip("::1")].contains(context.address)"#),
        Host::Block(block) => address(&format!("context.address.isInRange(ip(\"{block}\"))")),
    };
    ports(endpoint.ports) + &host
}

/// Returns what an `allow` needs beyond naming the peer. A name must not lead to a nearer address than its
/// pattern permits, and a wide block grants neither loopback nor the unspecified address.
fn grant_test(host: &Host) -> String {
    let by_name = |scopes: &str| {
        format!(
            "context has name && (!(context has address)\n    || context has scope && [{scopes}].contains(context.scope)\n    \
             || context has address_allowed && context.address_allowed)"
        )
    };
    match host {
        Host::Name(_) => by_name(r#""public", "private""#),
        Host::Subdomains(_) | Host::Any => by_name(r#""public""#),
        Host::Block(block) if block.network().is_unspecified() || block.contains(&aee_plan::LOCALHOST[0]) && !block.network().is_loopback() => {
            r#"!(context has name) && !context.address.isLoopback() && ![ip("0.0.0.0"), ip("::")].contains(context.address)"#.to_owned()
        }
        Host::Block(_) | Host::Localhost => "!(context has name)".to_owned(),
    }
}

fn ports(Ports(first, last): Ports) -> String {
    if first == last {
        format!("context.port == {first}")
    } else {
        format!("context.port >= {first} && context.port <= {last}")
    }
}

/// Quotes `text` for Cedar, whose escapes are the same as Rust's.
fn string_literal(text: &str) -> String {
    format!("\"{}\"", text.escape_default())
}
