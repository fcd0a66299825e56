//! Reads a model's reply for the audit log: the tokens that it took, and the tools that it asks for.

use http::HeaderMap;

use super::meter::ReplyMeter;
use super::tool_calls::{ToolCalls, bounded};
use super::usage::Usage;
use crate::event::{ModelReply, Tokens};
use crate::inspect::protocol::ReplyReader;

pub struct ReplySummary {
    model: String,
    meter: ReplyMeter,
}

impl ReplySummary {
    pub fn new(model: &str) -> Self {
        let mut meter = ReplyMeter::default();
        meter.usage.tool_calls = Some(ToolCalls::default());
        Self { model: bounded(model).to_owned(), meter }
    }
}

impl ReplyReader for ReplySummary {
    fn read_headers(&mut self, headers: &HeaderMap) {
        self.meter.usage.read_headers(headers);
    }

    fn feed(&mut self, data: &[u8]) {
        self.meter.feed(data);
    }

    fn finish(mut self: Box<Self>) -> ModelReply {
        self.meter.finish();
        let Usage { counts, tool_calls, .. } = self.meter.usage;
        // What only the total counts is thinking, which is output.
        let tokens =
            Tokens { input: counts.input, output: counts.sum() - counts.input, cached: counts.cached };
        ModelReply {
            model: self.model,
            tokens: (counts.sum() > 0).then_some(tokens),
            tool_calls: tool_calls.unwrap_or_default().into_names(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn tools_in(reply: &str) -> Vec<String> {
        let mut summary = Box::new(ReplySummary::new("m"));
        for piece in reply.as_bytes().chunks(7) {
            summary.feed(piece);
        }
        summary.finish().tool_calls
    }

    fn stream(events: &[Value]) -> String {
        events.iter().map(|event| format!("data: {event}\n\n")).collect()
    }

    #[test]
    fn each_api_gives_each_call_once_whether_it_streams_or_not() {
        let calls = [("1", "read"), ("2", "read"), ("3", "run")];
        let each =
            |form: &dyn Fn(&str, &str) -> Value| Vec::from_iter(calls.map(|(id, name)| form(id, name)));
        let chat = |id: &str, name: &str| json!({"id": id, "function": {"name": name, "arguments": "{}"}});
        let chat_delta = |id: &str, name: &str| json!({"choices": [{"delta": {"tool_calls": [{"index": 0, "id": id, "function": {"name": name}}]}}]});
        let item = |id: &str, name: &str| json!({"type": "function_call", "call_id": id, "name": name});
        let block = |id: &str, name: &str| json!({"type": "tool_use", "id": id, "name": name, "input": {"name": "x"}});
        let part = |_: &str, name: &str| json!({"functionCall": {"name": name, "args": {"name": "x"}}});
        let candidate =
            |id: &str, name: &str| json!({"candidates": [{"content": {"parts": [part(id, name)]}}]});
        let tool_use = |id: &str, name: &str| json!({"toolUse": {"toolUseId": id, "name": name}});
        let items = each(&|id, name| json!({"item": item(id, name)}));
        for reply in [
            json!({"choices": [{"message": {"tool_calls": each(&chat)}}]}).to_string(),
            // Some providers repeat the name with each piece of the arguments.
            stream(&[each(&chat_delta), vec![chat_delta("", "run"), chat_delta("", "")]].concat()),
            json!({"output": each(&item)}).to_string(),
            stream(&[items.clone(), items, vec![json!({"response": {"output": each(&item)}})]].concat()),
            json!({"content": each(&block)}).to_string(),
            stream(&each(&|id, name| json!({"content_block": block(id, name)}))),
            json!({"candidates": [{"content": {"parts": each(&part)}}]}).to_string(),
            json!(each(&candidate)).to_string(),
            stream(&each(&|id, name| json!({"response": candidate(id, name)}))),
            json!({"output": {"message": {"content": each(&tool_use)}}}).to_string(),
            stream(&each(&|id, name| json!({"start": tool_use(id, name)}))),
            stream(&each(&|id, name| json!({"contentBlockStart": {"start": tool_use(id, name)}}))),
        ] {
            assert_eq!(tools_in(&reply), ["read", "read", "run"], "{reply}");
        }
    }

    #[test]
    fn a_built_in_tool_is_named_by_its_type_and_an_offered_tool_is_no_call() {
        let output = json!([{"type": "message", "name": "x"}, {"type": "local_shell_call", "call_id": "1"}]);
        let reply = json!({"tools": [{"type": "function", "name": "offered"}], "output": output});
        assert_eq!(tools_in(&reply.to_string()), ["local_shell"]);
    }

    #[test]
    fn the_names_are_bounded_in_number_and_in_length() {
        let event = json!({"content_block": {"type": "tool_use", "name": "é".repeat(1000)}});
        let names = tools_in(&stream(&vec![event; 300]));
        assert_eq!((names.len(), names.concat().len()), (256, 256 * 128));
    }
}
