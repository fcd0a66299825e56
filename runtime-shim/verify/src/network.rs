//! Chooses the connections and requests to probe: an example of each rule's targets and exceptions, a near
//! miss beside each, and the requests of the `expect` lines.

use std::collections::BTreeMap;

use aee_lang::{
    Endpoint, Evaluator, Host, Kind, Peer, Policy, Ports, Protocol, Request, Service, Url, WebRequest,
};

use crate::Probe;
use crate::attempt::Attempt;
use crate::http::HttpProbe;

const MAX_PROBES: usize = 2000;
/// An address that is reserved for documentation (TEST-NET-1), which a policy is unlikely to name.
const UNNAMED_ADDRESS: [u8; 4] = [192, 0, 2, 1];

/// Returns at most `MAX_PROBES` network probes, without duplicates.
pub fn probes<'a>(policy: &'a Policy, evaluator: &Evaluator<'a>) -> Vec<Probe<'a>> {
    let connect =
        |protocol, endpoint: &Endpoint| Some(Request::Connect(protocol, endpoint.peer()?, endpoint.ports));
    let anywhere = Endpoint { host: Host::Any, ports: Ports::ALL }.example();
    let mut requests: Vec<_> = [Protocol::Tcp, Protocol::Udp]
        .into_iter()
        .filter_map(|protocol| connect(protocol, &anywhere))
        .collect();
    requests.push(Request::Connect(Protocol::Tcp, Peer::Address(UNNAMED_ADDRESS.into()), anywhere.ports));
    requests.extend(policy.expects.iter().flat_map(|expect| expect.requests.iter().cloned()));
    let mut inspected = Vec::new();
    for rule in &policy.rules {
        match &rule.kind {
            Kind::Connect { protocol, endpoints } => {
                for named in endpoints.list.iter().chain(&endpoints.except).map(Endpoint::example) {
                    // The near miss is the same host on an adjacent port.
                    let neighbour =
                        Endpoint { ports: Ports::one((named.ports.first ^ 1).max(2)), ..named.clone() };
                    requests.extend(
                        [named, neighbour].iter().filter_map(|endpoint| connect(*protocol, endpoint)),
                    );
                }
            }
            Kind::Web(web) => {
                for url in web.urls.list.iter().chain(&web.urls.except) {
                    let http_request = |verb, url| WebRequest {
                        service: Service::Http,
                        verb,
                        url,
                        name: None,
                        values: Vec::new(),
                    };
                    let neighbour = Url { path: vec![aee_lang::Segment::AnyDepth], ..url.clone() }.example();
                    inspected.extend(connect(Protocol::Tcp, &neighbour.endpoint));
                    // A DELETE ends an MCP session, and is part of what its rule allows.
                    let unusual = if web.service == Service::Mcp { "PUT" } else { "DELETE" };
                    let others = [http_request(unusual, url.example()), http_request("POST", neighbour)];
                    requests.extend(web.examples(url).into_iter().chain(others).map(Request::Web));
                }
            }
            _ => {}
        }
    }
    let attempt = |request: &Request| match request {
        // Only HTTP gets through to an inspected host, whatever a `connect` rule says.
        _ if inspected.contains(request) => None,
        Request::Connect(protocol, Peer::Name(host), ports) => {
            Some(Attempt::Connect(*protocol, host.clone(), ports.first))
        }
        Request::Connect(protocol, Peer::Address(host), ports) => {
            Some(Attempt::Connect(*protocol, host.to_string(), ports.first))
        }
        Request::Web(request) => HttpProbe::new(request).map(Attempt::Web),
        _ => None,
    };
    let distinct: BTreeMap<_, _> =
        requests.into_iter().take(MAX_PROBES).map(|request| (request.to_string(), request)).collect();
    let probe = |(text, request): (String, Request)| {
        Some(Probe { request: text, attempt: attempt(&request)?, decision: evaluator.decide(&request) })
    };
    distinct.into_iter().filter_map(probe).collect()
}
