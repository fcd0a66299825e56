//! The rules in force, and their replacement while connections are open.
//!
//! Whatever outlasts its decision holds a lease. New rules are put in on the gateway's one thread,
//! so no task runs between that and the end of each lease that they do not renew.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use aee_plan::{Dial, Origin, Plan, Resource, Route, Table, Verdict};
use tokio::sync::SetOnce;

use crate::inspect::Inspector;
use crate::names::NameTable;
use crate::proxy::Proxy;
use crate::upload::Upload;
use crate::{Supervisor, TaskContext, lock};

/// One policy's rules. What is in an `Arc` passes to the next.
pub struct NetworkRules {
    pub connect_table: Table,
    /// With the hosts of inspected rules as well, for the gateway's own connections.
    pub inspected_table: LazyLock<Table, Box<dyn FnOnce() -> Table + Send>>,
    pub ask_table: Table,
    pub listening: BTreeMap<u16, Origin>,
    pub inspector: Option<Arc<Inspector>>,
    pub upload: Arc<Upload>,

    pub names: Arc<Mutex<NameTable>>,
    pub proxy: Arc<Proxy>,
    pub supervisor: Arc<dyn Supervisor>,
    in_force: Weak<PolicyInForce>,
}

impl NetworkRules {
    fn new(
        plan: &Plan,
        inspector: Option<Inspector>,
        (supervisor, in_force): (Arc<dyn Supervisor>, Weak<PolicyInForce>),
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
            connect_table: Table::new(network.connect.clone()),
            inspected_table: LazyLock::new(Box::new(|| Table::new(gates))),
            ask_table: Table::new(network.ask.connect.clone()),
            listening: network.listening().into_iter().map(|(port, origin)| (port, origin.clone())).collect(),
            inspector: inspector.map(Arc::new),
            proxy: before.map_or_else(|| Arc::new(Proxy::from_env()), |old| Arc::clone(&old.proxy)),
            upload,
            names,
            supervisor,
            in_force,
        }
    }

    /// Returns the rules in force, if a reload has replaced these.
    pub fn newer(&self) -> Option<Arc<Self>> {
        Some(self.in_force.upgrade()?.current()).filter(|current| !std::ptr::eq(&**current, self))
    }

    /// Returns the `ask connect` rule that holds the connection, if one does.
    pub fn ask_rule_for(&self, dial: Dial<'_>) -> Option<&Origin> {
        if let Verdict::Denied(origin) = self.ask_table.decide(dial) { Some(origin) } else { None }
    }

    /// Whether some inspected rule names this host and port.
    pub fn inspects(&self, dial: Dial<'_>) -> bool {
        self.inspector.as_ref().is_some_and(|inspector| inspector.rule_kinds_at(dial).next().is_some())
    }
}

pub const DENIED_BY_RELOAD: &str = "the policy was reloaded while it waited, and no longer allows it";

/// This is set when a connection must end. All the leases on one connection share it.
pub type CloseSignal = Arc<SetOnce<()>>;

/// The permission for a connection or request to go on. A reload ends it unless `is_renewed` accepts the new
/// rules.
pub struct Lease {
    close_signal: CloseSignal,
    is_renewed: Box<dyn Fn(&NetworkRules) -> bool + Send + Sync>,
}

impl Lease {
    /// Completes once a reload has ended this lease, or another on the same connection.
    pub async fn ended(&self) {
        self.close_signal.wait().await;
    }
}

pub struct PolicyInForce {
    current: Mutex<Arc<NetworkRules>>,
    leases: Mutex<Vec<Weak<Lease>>>,
}

impl PolicyInForce {
    pub fn new(plan: &Plan, inspector: Option<Inspector>, supervisor: Arc<dyn Supervisor>) -> Arc<Self> {
        Arc::new_cyclic(|own| {
            let first = NetworkRules::new(plan, inspector, (supervisor, own.clone()), None);
            Self { current: Mutex::new(Arc::new(first)), leases: Mutex::default() }
        })
    }

    pub fn current(&self) -> Arc<NetworkRules> {
        Arc::clone(&lock(&self.current))
    }

    /// Puts `plan` in force, and ends each lease that it does not renew.
    pub fn replace(&self, plan: &Plan) {
        let old = self.current();
        let inspector = old.inspector.as_ref().map(|inspector| inspector.renewed(plan));
        let new = Arc::new(NetworkRules::new(
            plan,
            inspector,
            (Arc::clone(&old.supervisor), old.in_force.clone()),
            Some(&old),
        ));
        *lock(&self.current) = Arc::clone(&new);
        let leases: Vec<_> = lock(&self.leases).iter().filter_map(Weak::upgrade).collect();
        for lease in &leases {
            if !(lease.is_renewed)(&new) {
                let _ = lease.close_signal.set(());
            }
        }
    }
}

impl TaskContext {
    /// Returns a context with the rules that are in force at this moment.
    pub fn refreshed(&self) -> Self {
        Self { rules: self.in_force.current(), ..self.clone() }
    }

    pub fn is_current(&self) -> bool {
        Arc::ptr_eq(&self.rules, &lock(&self.in_force.current))
    }

    /// Takes a lease for something that this context's rules allowed. Returns `None` if a reload has already
    /// taken that away.
    pub fn lease(
        &self,
        close_signal: &CloseSignal,
        is_renewed: impl Fn(&NetworkRules) -> bool + Send + Sync + 'static,
    ) -> Option<Arc<Lease>> {
        if !self.is_current() && !is_renewed(&self.in_force.current()) {
            return None;
        }
        let lease =
            Arc::new(Lease { close_signal: Arc::clone(close_signal), is_renewed: Box::new(is_renewed) });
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
