//! The rules in force, and their replacement while connections are open.
//!
//! Whatever outlasts its decision holds a lease. New rules are put in on the gateway's one thread,
//! so no task runs between that and the end of each lease that they do not renew.

use std::sync::{Arc, Mutex, Weak};

use aee_plan::{Dial, Plan};

use tokio::sync::Notify;

use crate::inspect::Inspector;
use crate::rules::{CloseSignal, CurrentRules, NetworkRules};
use crate::{Supervisor, TaskContext, lock};

/// One policy as the gateway enforces it: its rules on connections, and its inspected rules.
#[derive(Clone)]
pub struct LoadedPolicy {
    pub rules: Arc<NetworkRules>,
    /// This is `None` if the run inspects nothing.
    pub inspector: Option<Arc<Inspector>>,
}

impl LoadedPolicy {
    /// Whether some inspected rule names this host and port.
    pub fn inspects(&self, dial: Dial<'_>) -> bool {
        self.inspector.as_ref().is_some_and(|inspector| inspector.rule_kinds_at(dial).next().is_some())
    }
}

/// The permission for a connection or request to go on. A reload ends it unless `is_renewed` accepts the new
/// policy.
pub struct Lease {
    close_signal: CloseSignal,
    is_renewed: Box<dyn Fn(&LoadedPolicy) -> bool + Send + Sync>,
    /// A policy for one request must last as long as that, or no label would reach its leases.
    _granted_by: Arc<PolicyInForce>,
}

impl Lease {
    /// Completes once a reload has ended this lease, or another on the same connection.
    pub async fn ended(&self) {
        self.close_signal.wait().await;
    }
}

/// The policy in force, and the leases that its successor must renew.
pub struct PolicyInForce {
    current: Mutex<LoadedPolicy>,
    leases: Mutex<Vec<Weak<Lease>>>,
    replaced: Notify,
    /// The policies that were put in force for one approved request each, with their whole plans. A reload leaves
    /// them alone, but a label holds for them too.
    for_one_request: Mutex<Vec<(Weak<Self>, Arc<Plan>)>>,
}

impl CurrentRules for PolicyInForce {
    fn current_rules(&self) -> Arc<NetworkRules> {
        Arc::clone(&lock(&self.current).rules)
    }
}

impl PolicyInForce {
    pub fn new(plan: &Plan, inspector: Option<Inspector>, supervisor: Arc<dyn Supervisor>) -> Arc<Self> {
        Self::after(None, plan, inspector, supervisor)
    }

    /// `before` holds the state of the run that is to be carried on.
    fn after(
        before: Option<&NetworkRules>,
        plan: &Plan,
        inspector: Option<Inspector>,
        supervisor: Arc<dyn Supervisor>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|own: &Weak<Self>| {
            let rules = NetworkRules::new(plan, inspector.is_some(), supervisor, own.clone(), before);
            let first = LoadedPolicy { rules: Arc::new(rules), inspector: inspector.map(Arc::new) };
            Self {
                current: Mutex::new(first),
                leases: Mutex::default(),
                replaced: Notify::new(),
                for_one_request: Mutex::default(),
            }
        })
    }

    pub fn current(&self) -> LoadedPolicy {
        lock(&self.current).clone()
    }

    /// Puts `plan` in force, and ends each lease that it does not renew.
    pub fn replace(&self, plan: &Plan) {
        let old = self.current();
        let inspector = old.inspector.as_ref().map(|inspector| inspector.renewed(plan));
        let rules = old.rules.successor(plan, inspector.is_some());
        let new = LoadedPolicy { rules: Arc::new(rules), inspector: inspector.map(Arc::new) };
        *lock(&self.current) = new.clone();
        self.replaced.notify_waiters();
        let leases: Vec<_> = lock(&self.leases).iter().filter_map(Weak::upgrade).collect();
        for lease in &leases {
            if !(lease.is_renewed)(&new) {
                let _ = lease.close_signal.set(());
            }
        }
        if old.rules.held != new.rules.held {
            let approved = lock(&self.for_one_request).clone();
            for (in_force, plan) in approved.iter().filter_map(|(own, plan)| Some((own.upgrade()?, plan))) {
                in_force.replace(&plan.holding(&new.rules.held));
            }
        }
    }
}

impl TaskContext {
    /// Returns a context with the rules that are in force at this moment.
    pub fn refreshed(&self) -> Self {
        Self { policy: self.in_force.current(), ..self.clone() }
    }

    /// Returns a context in which `plan` is in force, for one request or connection that was approved. It shares
    /// the run's limits and secrets.
    pub fn under_own_plan(&self, whole: &Arc<Plan>) -> Self {
        let LoadedPolicy { rules, inspector } = self.in_force.current();
        let plan = &whole.holding(&rules.held);
        let inspector = inspector.map(|inspector| inspector.renewed(plan));
        let in_force = PolicyInForce::after(Some(&rules), plan, inspector, Arc::clone(&rules.supervisor));
        let mut approved = lock(&self.in_force.for_one_request);
        approved.retain(|(own, _)| own.strong_count() > 0);
        approved.push((Arc::downgrade(&in_force), Arc::clone(whole)));
        Self { policy: in_force.current(), in_force, ..self.clone() }
    }

    /// Completes once a reload has replaced this context's rules.
    pub async fn replaced(&self) {
        let replaced = self.in_force.replaced.notified();
        if self.is_current() {
            replaced.await;
        }
    }

    pub fn is_current(&self) -> bool {
        Arc::ptr_eq(&self.policy.rules, &lock(&self.in_force.current).rules)
    }

    /// Takes a lease for something that this context's rules allowed. Returns `None` if a reload has already
    /// taken that away.
    pub fn lease(
        &self,
        close_signal: &CloseSignal,
        is_renewed: impl Fn(&LoadedPolicy) -> bool + Send + Sync + 'static,
    ) -> Option<Arc<Lease>> {
        if !self.is_current() && !is_renewed(&self.in_force.current()) {
            return None;
        }
        let lease = Arc::new(Lease {
            close_signal: Arc::clone(close_signal),
            is_renewed: Box::new(is_renewed),
            _granted_by: Arc::clone(&self.in_force),
        });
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
