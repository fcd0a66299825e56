//! Holds back each access to the source of a label, until the main loop has put that label in force.

use std::io;
use std::sync::{Arc, PoisonError, RwLock};

use aee_gateway::{Labeller, NotGained};
use aee_plan::{Labels, Origin};

use crate::errands::{ErrandSender, Errands};

/// What gives the sandbox a label.
#[derive(Clone)]
pub struct Cause {
    pub label: String,
    /// The access, as a policy spells it.
    pub request: String,
    /// The `label` statement, or `None` for a file that carries a mark.
    pub rule: Option<Origin>,
}

/// What the agent is to be told, or why the source must stay closed.
pub type Gained = Result<String, NotGained>;
/// The gains that wait for the main loop.
pub type Gains = Errands<Cause, Gained>;

/// The gateway, the MCP relay and the answers to the broker share it.
pub struct LabelGate {
    /// The labels whose sources may be read.
    settled: RwLock<Labels>,
    main_loop: ErrandSender<Cause, Gained>,
}

impl LabelGate {
    pub fn new(settled: Labels) -> io::Result<(Arc<Self>, Gains)> {
        let (gains, main_loop) = Errands::new()?;
        Ok((Arc::new(Self { settled: RwLock::new(settled), main_loop }), gains))
    }

    pub fn is_settled(&self, label: &str) -> bool {
        self.settled.read().unwrap_or_else(PoisonError::into_inner).contains(label)
    }

    pub fn settle(&self, labels: Labels) {
        self.settled.write().unwrap_or_else(PoisonError::into_inner).extend(labels);
    }

    /// Blocks until the sandbox has gained the label.
    pub fn pass(&self, cause: Cause) -> Gained {
        let ended = NotGained { label: cause.label.clone(), why: "the sandbox has ended".to_owned() };
        self.main_loop.send(cause).unwrap_or(Err(ended))
    }
}

impl Labeller for LabelGate {
    fn has_gained(&self, source: &Origin) -> bool {
        source.label.as_ref().is_none_or(|label| self.is_settled(label))
    }

    fn gain(&self, source: &Origin, request: &str) -> Gained {
        let label = source.label.clone().unwrap_or_default();
        self.pass(Cause { label, request: request.to_owned(), rule: Some(source.clone()) })
    }
}
