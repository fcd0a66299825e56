//! One policy's rules on connections, with the state of the run that is needed to enforce them.
//!
//! The rules never change. A reload makes new ones, which a task that has waited finds through `newer`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use aee_plan::{Dial, Labels, Origin, Plan, Resource, Route, Table, Verdict};
use tokio::sync::SetOnce;

use crate::lookups::ChosenNames;
use crate::names::NameTable;
use crate::proxy::Proxy;
use crate::refusal::Refusal;
use crate::upload::Upload;
use crate::{Supervisor, labels};

/// Knows which rules are in force.
pub trait CurrentRules: Send + Sync {
    fn current_rules(&self) -> Arc<NetworkRules>;
}

/// One policy's rules on connections. The fields that are in an `Arc` pass on to the next policy's.
pub struct NetworkRules {
    /// The `connect` rules.
    pub connect_table: Table,
    /// The `connect` rules, and the hosts of inspected rules and routes. It decides the gateway's own
    /// connections.
    pub inspected_table: LazyLock<Table, Box<dyn FnOnce() -> Table + Send>>,
    /// The `ask connect` rules, which are compiled as denials.
    pub ask_table: Table,
    /// The `connect` sources of each label, which are compiled as denials.
    source_tables: Vec<Table>,
    /// The labels under which these rules apply.
    pub held: Labels,
    /// The rule that opens each port of `allow listen`.
    pub listening: BTreeMap<u16, Origin>,
    pub upload: Arc<Upload>,
    pub names: Arc<Mutex<NameTable>>,
    pub chosen_names: Arc<ChosenNames>,
    pub proxy: Arc<Proxy>,
    pub supervisor: Arc<dyn Supervisor>,
    in_force: Weak<dyn CurrentRules>,
}

impl NetworkRules {
    pub fn new(
        plan: &Plan,
        is_inspecting: bool,
        supervisor: Arc<dyn Supervisor>,
        in_force: Weak<dyn CurrentRules>,
        before: Option<&Self>,
    ) -> Self {
        let network = &plan.network;
        let connect = network.connect.iter().filter(|_| is_inspecting).cloned();
        let gates: Vec<_> =
            connect.chain(network.gates()).chain(network.routes.iter().map(Route::gate)).collect();
        let (upload, names): (Arc<Upload>, _) =
            before.map(|old| (Arc::clone(&old.upload), Arc::clone(&old.names))).unwrap_or_default();
        upload.set(plan.limit(Resource::Upload));
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for source in &network.label_sources.connect {
            sources.entry(&source.origin.label).or_default().push(source.clone());
        }

        Self {
            connect_table: Table::new(network.connect.clone()),
            inspected_table: LazyLock::new(Box::new(|| Table::new(gates))),
            ask_table: Table::new(network.ask.connect.clone()),
            source_tables: sources.into_values().map(Table::new).collect(),
            held: network.held.clone(),
            listening: network.listening().into_iter().map(|(port, origin)| (port, origin.clone())).collect(),
            proxy: before.map_or_else(|| Arc::new(Proxy::from_env()), |old| Arc::clone(&old.proxy)),
            chosen_names: before.map(|old| Arc::clone(&old.chosen_names)).unwrap_or_default(),
            upload,
            names,
            supervisor,
            in_force,
        }
    }

    /// Returns the rules of `plan`, which carry on this run's state.
    pub fn successor(&self, plan: &Plan, is_inspecting: bool) -> Self {
        Self::new(plan, is_inspecting, Arc::clone(&self.supervisor), self.in_force.clone(), Some(self))
    }

    /// Returns the rules in force, if a reload has replaced these.
    pub fn newer(&self) -> Option<Arc<Self>> {
        Some(self.in_force.upgrade()?.current_rules()).filter(|current| !std::ptr::eq(&**current, self))
    }

    /// Returns the `ask connect` rule that holds the connection, if one does.
    pub fn ask_rule_for(&self, dial: Dial<'_>) -> Option<&Origin> {
        if let Verdict::Denied(origin) = self.ask_table.decide(dial) { Some(origin) } else { None }
    }

    /// Returns the sources by which the connection would give the sandbox new labels. If its address will never be
    /// known, each source on addresses counts.
    pub fn new_sources_for(&self, dial: Dial<'_>, is_unresolved: bool) -> Vec<&Origin> {
        let matching = self.source_tables.iter().filter_map(|table| match table.decide(dial) {
            Verdict::Denied(source) => Some(source),
            _ => is_unresolved.then(|| table.needing_address(dial)).flatten(),
        });
        matching.filter(|source| labels::is_new(self.supervisor.labeller(), source)).collect()
    }

    /// Charges `bytes` and a body's known size to `limit upload`, both or neither. What is refused must not
    /// be sent.
    pub fn charge_upload(&self, bytes: usize, body: Option<u64>) -> Result<(), Refusal> {
        self.upload.charge(bytes, body, &*self.supervisor)
    }
}

pub const DENIED_BY_RELOAD: &str =
    "the policy was reloaded while it waited, or the sandbox gained a label, and it is no longer allowed";

/// This is set when a connection must end. All the leases on one connection share it.
pub type CloseSignal = Arc<SetOnce<()>>;
