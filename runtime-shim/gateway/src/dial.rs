//! Decides a connection, and finds the addresses that may be dialled for it.
//!
//! The addresses returned are the ones that were checked: nothing is resolved twice.

use std::io;
use std::net::{IpAddr, SocketAddr};

use aee_plan::{Dial, LOCALHOST, Protocol, Scope, Verdict};

use crate::{Event, Shared};

/// What the sandbox asked for.
pub struct Target {
    pub protocol: Protocol,
    pub name: Option<String>,
    pub dialled: SocketAddr,
}

impl Target {
    pub fn new(protocol: Protocol, dialled: SocketAddr, shared: &Shared) -> Self {
        let dialled = SocketAddr::new(dialled.ip().to_canonical(), dialled.port());
        Self { protocol, name: shared.names.lock().ok().and_then(|names| names.name(dialled.ip())), dialled }
    }

    pub fn dial(&self) -> Dial<'_> {
        let address = self.name.is_none().then(|| (self.dialled.ip(), Scope::of(self.dialled.ip(), false)));
        Dial { protocol: self.protocol, port: self.dialled.port(), name: self.name.as_deref(), address }
    }

    /// Records the verdict. `None` means refused. The list is empty only where the name
    /// is allowed, has no address here, and `proxied` says that a proxy will resolve it.
    pub async fn admit(&self, shared: &Shared, proxied: bool) -> Option<Vec<SocketAddr>> {
        let (dial, port) = (self.dial(), self.dialled.port());
        let record = |dial, verdict: Verdict<'_>| {
            shared.supervisor.record(&Event::Decided(dial, verdict)) && verdict.is_allowed()
        };
        let verdict = shared.table.decide(dial);
        let Some(name) = dial.name.filter(|_| verdict.is_allowed()) else {
            // A service on the host's localhost may listen on either address.
            let twins = LOCALHOST
                .into_iter()
                .filter(|twin| LOCALHOST.contains(&self.dialled.ip()) && *twin != self.dialled.ip());
            let twins = twins.filter(|twin| {
                shared.table.decide(Dial { address: Some((*twin, Scope::Local)), ..dial }).is_allowed()
            });
            return record(dial, verdict)
                .then(|| [self.dialled].into_iter().chain(twins.map(|twin| (twin, port).into())).collect());
        };
        if let Ok(mut names) = shared.names.lock() {
            names.keep(name);
        }
        let resolved = match resolve(name, port).await {
            Ok(resolved) => resolved,
            Err(_) if proxied => return record(dial, verdict).then(Vec::new),
            Err(error) => {
                record(dial, verdict);
                shared.supervisor.record(&Event::Unreachable(dial, &error));
                return None;
            }
        };
        let each = resolved.into_iter().map(|address| Dial { address: Some(address), ..dial });
        let (allowed, refused): (Vec<_>, Vec<_>) =
            each.map(|dial| (dial, shared.table.decide(dial))).partition(|(_, verdict)| verdict.is_allowed());
        // A proxy resolves the name again, and may pick any of these.
        let &(dial, verdict) = refused.first().filter(|_| proxied).or(allowed.first()).or(refused.first())?;
        record(dial, verdict)
            .then(|| allowed.iter().filter_map(|(dial, _)| Some((dial.address?.0, port).into())).collect())
    }
}

async fn resolve(name: &str, port: u16) -> io::Result<Vec<(IpAddr, Scope)>> {
    let resolved = tokio::net::lookup_host((name, port)).await?;
    let own: Vec<_> = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
    Ok(resolved
        .map(|found| found.ip().to_canonical())
        .map(|address| (address, Scope::of(address, own.contains(&address))))
        .collect())
}
