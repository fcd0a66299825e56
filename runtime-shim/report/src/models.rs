//! Sums up the replies of models: their tokens, and the tools that they asked for.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::record::{Record, Tokens};
use crate::tally::Tally;

#[derive(Default, Serialize)]
pub struct Models {
    pub models: BTreeMap<String, ModelUse>,
    pub tokens: Tokens,
    pub tool_calls: Tally,
}

#[derive(Default, Serialize)]
pub struct ModelUse {
    pub turns: u64,
    pub tokens: Tokens,
}

impl Models {
    pub fn add(&mut self, response: &Record) {
        let Some(name) = model_of(response) else { return };
        let tokens = response.aee().tokens.unwrap_or_default();
        let model = self.models.entry(name.to_owned()).or_default();
        model.turns += 1;
        model.tokens.add(tokens);
        self.tokens.add(tokens);
        for tool in &response.aee().tool_calls {
            self.tool_calls.add(tool);
        }
    }

    pub fn turns(&self) -> u64 {
        self.models.values().map(|model| model.turns).sum()
    }
}

/// Returns the model's name if the response is a model's.
pub fn model_of(response: &Record) -> Option<&str> {
    let aee = response.aee();
    aee.model.as_deref().or((aee.tokens.is_some() || !aee.tool_calls.is_empty()).then_some("unnamed model"))
}
