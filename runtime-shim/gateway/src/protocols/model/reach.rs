//! Finds what a request's body reaches besides its own model: other models, and whatever the provider would
//! call or fetch for it.
//!
//! Providers keep adding ways to do that. So tools are held to a list of those that the client runs, and a
//! URL counts wherever it is not part of the conversation's text.

use serde_json::{Map, Value};

use crate::json;

/// These keys have the provider search, connect or work on later. Every key in these lists is in lower case
/// and without `_`.
const OUTWARD_KEYS: &str =
    "background datasources enablesearch mcpservers plugins searchparameters websearchoptions";
/// At the top level, these keys hold text for the model, in which a URL is only text.
const CONVERSATION_KEYS: &str = "functions input instructions messages prediction prompt responseformat stop stopsequences \
                            suffix system text tools user";
/// At any depth, these keys hold the client's own schemas and data, which no provider acts on.
const OPAQUE_KEYS: &str = "annotations arguments citations clientmetadata guidedjson inputexamples inputschema jsonschema metadata \
                      outputschema parameters schema structuredoutputs";
/// In the conversation, these keys take a URL in place of a file's contents.
const MEDIA_KEYS: &str = "audio data document file filedata fileid image images video";
/// The types of tool that the client runs, without a version's date.
const CLIENT_TOOLS: &str = "advisor apply_patch bash browser_toolset computer computer_toolset computer_use_preview custom function local_shell \
                            memory namespace text_editor tool_search tool_search_tool_bm25 tool_search_tool_regex wait";

/// What a request's body reaches.
#[derive(Default)]
pub struct Reach {
    pub models: Vec<String>,
    /// The first thing that reaches out, worded as the end of a sentence.
    pub outward: Option<String>,
}

fn is_in(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|known| known == key)
}

pub fn survey(body: &Map<String, Value>) -> Reach {
    let mut found = Reach::default();
    for (written, value) in body {
        let key = json::normalized_key(written);
        let is_off =
            matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty);
        // A stored prompt brings its own tools, and `"fallbacks": "default"` its own models.
        let is_unseen = key == "prompt" && value.is_object() || key == "fallbacks" && !value.is_array();
        if !is_off && (is_in(OUTWARD_KEYS, &key) || is_unseen) {
            found.note(format!("{} has the provider do more", json::quote_excerpt(written)));
        }
        found.visit(&key, value, is_in(CONVERSATION_KEYS, &key));
    }
    found
}

impl Reach {
    fn note(&mut self, what: String) {
        self.outward.get_or_insert(what);
    }

    fn visit(&mut self, key: &str, value: &Value, in_conversation: bool) {
        match value {
            _ if is_in(OPAQUE_KEYS, key) => {}
            Value::Array(items) => {
                for item in items {
                    self.visit(key, item, in_conversation);
                }
            }
            Value::String(model) if matches!(key, "model" | "models" | "fallbacks") => {
                self.models.push(model.clone())
            }
            Value::String(text) if is_link(key, text, in_conversation) => {
                self.note(format!(
                    "the provider could call the URL in its {}; send a file's contents instead",
                    json::quote_excerpt(key)
                ));
            }
            Value::Object(members) => self.object(key, members, in_conversation),
            _ => {}
        }
    }

    fn object(&mut self, key: &str, members: &Map<String, Value>, in_conversation: bool) {
        let Ok(kind) = json::typed_member(members, "type", Value::as_str) else {
            return self.note("one of its parts has no one `type`".to_owned());
        };
        if matches!(key, "tools" | "definition") && !is_client_tool(kind, members) {
            self.note(format!(
                "the provider would run its tool {}",
                json::quote_excerpt(kind.unwrap_or("with no type"))
            ));
        }
        for (written, inner) in members {
            let key = json::normalized_key(written);
            // These hold what the model and the client's tools once gave each other, or a document in plain
            // text.
            let is_text = matches!(
                (kind.unwrap_or_default(), &*key),
                ("tool_use", "input")
                    | ("local_shell_call" | "shell_call", "action")
                    | ("browser_state", "tabs" | "statechanges")
                    | ("text", "data")
            );
            if !(is_text && in_conversation) {
                self.visit(&key, inner, in_conversation);
            }
        }
    }
}

fn is_link(key: &str, text: &str, in_conversation: bool) -> bool {
    // Base64 has no colon.
    let has_scheme = || text.contains(':');
    match key {
        _ if text.starts_with("data:") || text.is_empty() => false,
        _ if ["url", "urls", "uri", "uris"].iter().any(|end| key.ends_with(end)) => true,
        _ if in_conversation => is_in(MEDIA_KEYS, key) && has_scheme(),
        _ => text.contains("://") || matches!(key, "apibase" | "endpoint"),
    }
}

fn is_client_tool(kind: Option<&str>, tool: &Map<String, Value>) -> bool {
    let dated = |kind: &str| {
        kind.rsplit_once('_')
            .filter(|(_, date)| date.len() == 8 && date.parse::<u32>().is_ok())
            .map(|(name, _)| name.len())
    };
    match kind {
        None => {
            let is_described =
                |key: &String| is_in("function inputschema parameters", &json::normalized_key(key));
            let nested = tool.iter().filter(|(_, value)| value.is_object());
            let nested: Vec<_> = nested
                .map(|(key, _)| key)
                .filter(|key| !is_in("cachecontrol outputschema", &json::normalized_key(key)))
                .collect();
            !nested.is_empty() && nested.into_iter().all(is_described)
        }
        Some("shell") => json::member(tool, "environment").is_ok_and(|place| {
            place.is_none_or(|place| place.get("type").is_some_and(|kind| kind == "local"))
        }),
        Some(kind) => is_in(CLIENT_TOOLS, dated(kind).and_then(|length| kind.get(..length)).unwrap_or(kind)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey_of(members: &str) -> Reach {
        survey(&serde_json::from_str(&format!("{{{members}}}")).unwrap())
    }

    #[test]
    fn what_the_provider_would_fetch_or_run_is_found_at_any_depth() {
        for members in [
            r#""messages": [{"content": [{"type": "image_url", "image_url": {"url": "https://x.test"}}]}]"#,
            r#""messages": [{"content": [{"type": "image_url", "image_url": "x.test/a"}]}]"#,
            r#""messages": [{"content": [{"type": "tool_result", "content": [{"source": {"type": "url", "URL": "//x.test"}}]}]}]"#,
            r#""messages": [{"content": [{"type": "input_audio", "input_audio": {"data": "https://x.test"}}]}]"#,
            r#""messages": [{"content": [{"type": "tool_addition", "tool": {"definition": {"type": "web_fetch_20260209"}}}]}]"#,
            r#""input": [{"type": "input_file", "file_url": "https://x.test"}]"#,
            r#""input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]"#,
            r#""tools": [{"type": "mcp", "connector_id": "mail"}]"#,
            r#""tools": [{"type": "function", "Type": "web_search"}]"#,
            r#""tools": [{"type": "shell", "environment": {"type": "container_auto"}}]"#,
            r#""tools": [{"googleSearch": {}}]"#,
            r#""tools": [{"name": "f", "input_schema": {}, "googleSearch": {}}]"#,
            r#""tools": [{"type": "not_invented_yet"}]"#,
            r#""mcp_servers": [{"name": "a"}]"#,
            r#""web_search_options": {}"#,
            r#""prompt": {"id": "stored"}"#,
            r#""fallbacks": "default""#,
            r#""background": true"#,
            r#""not_invented_yet": {"hook": "https://x.test"}"#,
        ] {
            assert!(survey_of(members).outward.is_some(), "{members}");
        }
    }

    #[test]
    fn text_schemas_and_the_clients_own_tools_are_not() {
        for members in [
            r#""messages": [{"content": "https://x.test"}, {"content": [{"type": "text", "text": "https://x.test"}]}]"#,
            r#""messages": [{"content": [{"type": "tool_use", "input": {"url": "https://x.test", "model": "m"}}]}]"#,
            r#""messages": [{"content": [{"image_url": {"url": "data:image/png;base64,AAAA"}}, {"source": {"data": "//uQ"}}]}]"#,
            r#""messages": [{"content": [{"source": {"type": "text", "data": "https://x.test"}}]}]"#,
            r#""tools": [{"name": "f", "input_schema": {"properties": {"url": {"type": ["string"]}, "model": "m"}}}]"#,
            r#""tools": [{"type": "function", "function": {"parameters": {"$schema": "https://x.test"}}}, {"type": "bash_20250124"}]"#,
            r#""input": [{"type": "local_shell_call", "action": {"env": {"DATABASE_URL": "a://b"}}}], "client_metadata": {"a": "https://x.test"}"#,
            r#""metadata": {"url": "https://x.test"}, "mcp_servers": [], "background": false, "top_k": 4"#,
        ] {
            let found = survey_of(members);
            assert_eq!((found.outward, found.models), (None, Vec::new()), "{members}");
        }
    }

    #[test]
    fn other_models_are_found() {
        let found = survey_of(
            r#""fallbacks": [{"model": "a"}, "b"], "models": ["c"], "tools": [{"type": "advisor_20260301", "model": "d"}]"#,
        );
        assert_eq!(found.models, ["a", "b", "c", "d"]);
    }
}
