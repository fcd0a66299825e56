//! The protocols that the gateway reads, each behind the trait `Protocol`.
//!
//! Their modules are private, so that the core cannot import one. `Inspection` hands them to the core.

mod a2a;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod git;
mod graphql;
mod inspection;
mod json_error;
mod mcp;
mod model;
mod registry;
mod rpc;
mod s3;

use std::sync::Arc;

use aee_plan::Plan;

pub use self::inspection::Inspection;
pub use self::mcp::stdio::{McpRelay, McpServer};
pub use self::registry::{Lockfile, Lockfiles, RewriteRefused};
use crate::inspect::protocol::Protocol;

/// Returns one instance of each protocol. Where several know a request, the earlier one's reading is
/// preferred.
fn all(plan: &Plan, lockfiles: Arc<Lockfiles>) -> Vec<Arc<dyn Protocol>> {
    vec![
        Arc::new(git::Git::default()),
        Arc::new(graphql::Graphql::default()),
        Arc::new(registry::Registries::new(&plan.network.inspect, lockfiles, Arc::default())),
        Arc::new(a2a::A2a),
        Arc::new(mcp::http::Mcp),
        Arc::new(model::Models::new(plan)),
        Arc::new(s3::S3),
    ]
}

#[cfg(test)]
mod tests {
    use aee_plan::{Architecture, Service};

    use super::*;

    #[test]
    fn each_service_but_plain_http_has_one_protocol() {
        let protocols = all(&Plan::empty(Architecture::NATIVE), Arc::default());
        for service in Service::all() {
            let count = protocols.iter().filter(|protocol| protocol.speaks(service)).count();
            assert_eq!(count, usize::from(service != Service::Http), "{service:?}");
        }
    }
}
