//! The rules in force, and their replacement while connections are open.
//!
//! Whatever outlasts its decision holds a lease. New rules are put in on the gateway's one thread,
//! so no task runs between that and the end of each lease that they do not renew.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use aee_plan::{Dial, Origin, Plan, Resource, Route, Table, Verdict};
use tokio::sync::SetOnce;

use crate::inspect::Inspector;
use crate::names::Names;
use crate::proxy::Proxy;
use crate::upload::Upload;
use crate::{Context, Supervisor, lock};

/// One policy's rules. What is in an `Arc` passes to the next.
pub struct Shared {
    pub table: Table,
    /// With the hosts of inspected rules as well, for the gateway's own connections.
    pub gates: LazyLock<Table, Box<dyn FnOnce() -> Table + Send>>,
    pub asks: Table,
    pub listening: BTreeMap<u16, Origin>,
    pub inspector: Option<Arc<Inspector>>,
    pub upload: Arc<Upload>,

    pub names: Arc<Mutex<Names>>,
    pub proxy: Arc<Proxy>,
    pub supervisor: Arc<dyn Supervisor>,
    in_force: Weak<InForce>,
}

impl Shared {
    fn new(
        plan: &Plan,
        inspector: Option<Inspector>,
        (supervisor, in_force): (Arc<dyn Supervisor>, Weak<InForce>),
        before: Option<&Self>,
    ) -> Self {
        let network = &plan.network;
        let connect = network.connect.iter().filter(|_| inspector.is_some()).cloned();
        let gates: Vec<_> =
            connect.chain(network.gates()).chain(network.routes.iter().map(Route::gate)).collect();
        let (upload, names): (Arc<Upload>, _) =
            before.map(|old| (Arc::clone(&old.upload), Arc::clone(&old.names))).unwrap_or_default();
        upload.set(plan.limit(Resource::Upload));

        Self {
            table: Table::new(network.connect.clone()),
            gates: LazyLock::new(Box::new(|| Table::new(gates))),
            asks: Table::new(network.ask.connect.clone()),
            listening: network.listening().into_iter().map(|(port, origin)| (port, origin.clone())).collect(),
            inspector: inspector.map(Arc::new),
            proxy: before.map_or_else(|| Arc::new(Proxy::from_env()), |old| Arc::clone(&old.proxy)),
            upload,
            names,
            supervisor,
            in_force,
        }
    }

    /// The rules in force, if they are no longer these.
    pub fn newer(&self) -> Option<Arc<Self>> {
        Some(self.in_force.upgrade()?.current()).filter(|current| !std::ptr::eq(&**current, self))
    }

    /// The `ask connect` that holds it.
    pub fn asking(&self, dial: Dial<'_>) -> Option<&Origin> {
        if let Verdict::Denied(origin) = self.asks.decide(dial) { Some(origin) } else { None }
    }

    pub fn inspects(&self, dial: Dial<'_>) -> bool {
        self.inspector.as_ref().is_some_and(|inspector| inspector.kinds_at(dial).next().is_some())
    }
}

pub const OVERTAKEN: &str = "the policy was reloaded while it waited, and no longer allows it";

/// Set when a connection must end.
pub type Cut = Arc<SetOnce<()>>;

pub struct Lease {
    cut: Cut,
    is_renewed: Box<dyn Fn(&Shared) -> bool + Send + Sync>,
}

impl Lease {
    pub async fn ended(&self) {
        self.cut.wait().await;
    }
}

pub struct InForce {
    current: Mutex<Arc<Shared>>,
    leases: Mutex<Vec<Weak<Lease>>>,
}

impl InForce {
    pub fn new(plan: &Plan, inspector: Option<Inspector>, supervisor: Arc<dyn Supervisor>) -> Arc<Self> {
        Arc::new_cyclic(|own| {
            let first = Shared::new(plan, inspector, (supervisor, own.clone()), None);
            Self { current: Mutex::new(Arc::new(first)), leases: Mutex::default() }
        })
    }

    pub fn current(&self) -> Arc<Shared> {
        Arc::clone(&lock(&self.current))
    }

    pub fn replace(&self, plan: &Plan) {
        let old = self.current();
        let inspector = old.inspector.as_ref().map(|inspector| inspector.renewed(plan));
        let new = Arc::new(Shared::new(
            plan,
            inspector,
            (Arc::clone(&old.supervisor), old.in_force.clone()),
            Some(&old),
        ));
        *lock(&self.current) = Arc::clone(&new);
        let leases: Vec<_> = lock(&self.leases).iter().filter_map(Weak::upgrade).collect();
        leases.iter().filter(|lease| !(lease.is_renewed)(&new)).for_each(|lease| _ = lease.cut.set(()));
    }
}

impl Context {
    /// With the rules that are in force now.
    pub fn refreshed(&self) -> Self {
        Self { shared: self.in_force.current(), ..self.clone() }
    }

    pub fn is_current(&self) -> bool {
        Arc::ptr_eq(&self.shared, &lock(&self.in_force.current))
    }

    /// For something that this context's rules allowed. `None` if later ones already do not.
    pub fn lease(
        &self,
        cut: &Cut,
        is_renewed: impl Fn(&Shared) -> bool + Send + Sync + 'static,
    ) -> Option<Arc<Lease>> {
        if !self.is_current() && !is_renewed(&self.in_force.current()) {
            return None;
        }
        let lease = Arc::new(Lease { cut: Arc::clone(cut), is_renewed: Box::new(is_renewed) });
        let mut leases = lock(&self.in_force.leases);
        if leases.len() == leases.capacity() {
            leases.retain(|lease| lease.strong_count() > 0);
            let live = leases.len();
            leases.reserve(live.max(16));
        }
        leases.push(Arc::downgrade(&lease));
        Some(lease)
    }
}
