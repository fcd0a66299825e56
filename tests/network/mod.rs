//! Rules on connections, with the gateway and in direct mode. `web` has the rules on requests.

mod connections;
mod direct;
mod direct_agreement;
mod loopback;
mod tools;

#[expect(clippy::duplicate_mod, reason = "the same tests, in direct mode")]
#[path = "connections.rs"]
mod connections_direct;
