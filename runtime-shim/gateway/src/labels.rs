//! Has the sandbox gain a label before the gateway sends a request that is its source.

use std::sync::Arc;

use aee_plan::Origin;

/// Gives the sandbox its labels. Any thread may use it.
pub trait Labeller: Send + Sync {
    /// Whether the sandbox holds the label that `source` gives, and all that it forbids has been cut.
    fn has_gained(&self, source: &Origin) -> bool;
    /// Blocks until that is so. Returns what the agent is to be told, which is empty if it has been told already.
    fn gain(&self, source: &Origin, request: &str) -> Result<String, NotGained>;
}

/// Why a source cannot be delivered. The text follows "denied REQUEST: ".
#[derive(Debug, thiserror::Error)]
#[error("it gives the label {label}, and {why}")]
pub struct NotGained {
    pub label: String,
    pub why: String,
}

impl NotGained {
    pub fn new(source: &Origin, why: impl ToString) -> Self {
        Self { label: source.label.clone().unwrap_or_default(), why: why.to_string() }
    }
}

/// Whether `source` gives a label that the sandbox has yet to gain.
pub fn is_new(labeller: Option<&Arc<dyn Labeller>>, source: &Origin) -> bool {
    !labeller.is_some_and(|labeller| labeller.has_gained(source))
}

/// Gains the label of `source`, and blocks meanwhile.
pub fn gain(
    labeller: Option<&Arc<dyn Labeller>>,
    source: &Origin,
    request: &str,
) -> Result<String, NotGained> {
    labeller.ok_or_else(|| NotGained::new(source, "this run keeps no labels"))?.gain(source, request)
}

/// Does as `gain`, and leaves the gateway's thread free, since that must put the label's rules in force.
pub async fn await_gain(
    labeller: Option<&Arc<dyn Labeller>>,
    source: &Origin,
    request: String,
) -> Result<String, NotGained> {
    let (labeller, own) = (labeller.cloned(), source.clone());
    let gained = tokio::task::spawn_blocking(move || gain(labeller.as_ref(), &own, &request)).await;
    gained.map_err(|error| NotGained::new(source, error))?
}
