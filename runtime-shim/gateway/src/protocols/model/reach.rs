//! Finds what a request's body reaches besides its own model: other models, and whatever the provider would
//! call or fetch for it.
//!
//! Providers keep adding ways to do that. So tools are held to a list of those that the client runs, and a
//! URL counts wherever it is not part of the conversation's text.

use serde_json::{Map, Value};

use crate::json;

/// These keys have the provider search, connect, work on later or add what it has stored. Every key in these
/// lists is in lower case and without `_`.
const OUTWARD_KEYS: &str =
    "background cachedcontent datasources enablesearch mcpservers plugins searchparameters websearchoptions";
/// At the top level, these keys hold text for the model, in which a URL is only text.
const CONVERSATION_KEYS: &str = "content contents functions input inputtext instructions message messages prediction prompt \
                            responseformat stop suffix system systeminstruction text texts title toolconfig tools user";
/// These keys hold a request inside the request, or more of its top-level settings.
const ENVELOPE_KEYS: &str = "additionalmodelrequestfields generatecontentrequest request requests";
/// At any depth, these keys hold the client's own schemas and data, which no provider acts on.
const OPAQUE_KEYS: &str = "annotations arguments citations clientmetadata functiondeclarations guidedjson inputexamples \
                      inputschema internalchatmessagemetadatapassthrough jsonschema labels metadata outputschema parameters \
                      requestmetadata responsejsonschema responseschema schema stopsequences structuredoutputs";
/// In the conversation, these keys take a URL in place of a file's contents.
const MEDIA_KEYS: &str = "audio data document file filedata fileid image images video";
/// The types of tool that the client runs, without a version's date.
const CLIENT_TOOLS: &str = "advisor apply_patch bash browser_toolset clock computer computer_toolset computer_use_preview custom \
                            function local_shell memory namespace text_editor tool_search tool_search_tool_bm25 \
                            tool_search_tool_regex wait";
/// Gemini's and Bedrock's tools have no type, and are told by their keys. The client runs these.
const CLIENT_TOOL_KEYS: &str = "cachepoint computeruse functiondeclarations toolspec";
/// The provider runs these. A tool that has one is not the client's, whatever else it has.
const PROVIDER_TOOL_KEYS: &str = "codeexecution enterprisewebsearch filesearch googlemaps googlesearch googlesearchretrieval \
                                  mcpservers retrieval systemtool urlcontext";

/// What a request's body reaches.
#[derive(Default)]
pub struct Reach {
    /// The models that it names, apart from its own `model`.
    pub models: Vec<String>,
    /// It lets the provider fall back on models of its own choice.
    pub has_default_fallbacks: bool,
    /// The first thing that reaches out, worded as the end of a sentence.
    pub outward: Option<String>,
}

fn is_in(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|known| known == key)
}

pub fn survey(body: &Map<String, Value>) -> Reach {
    let mut found = Reach::default();
    for (key, value) in body.iter().filter(|(key, value)| *key != "model" || !value.is_string()) {
        found.setting(key, value);
    }
    found
}

impl Reach {
    /// Visits one member at the top level of a request.
    fn setting(&mut self, written: &str, value: &Value) {
        let key = json::normalized_key(written);
        let is_off =
            matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty);
        // A stored prompt brings its own tools, and a named set of fallbacks its own models.
        let is_unseen = key == "prompt" && value.is_object() || key == "fallbacks" && !value.is_array();
        match value {
            Value::String(name) if key == "fallbacks" && name == "default" => {
                self.has_default_fallbacks = true
            }
            _ if !is_off && (is_in(OUTWARD_KEYS, &key) || is_unseen) => {
                self.note(format!("{} has the provider do more", json::quote_excerpt(written)));
                self.visit(&key, value, false);
            }
            Value::Array(requests) if is_in(ENVELOPE_KEYS, &key) => {
                for request in requests {
                    self.setting(written, request);
                }
            }
            Value::Object(request) if is_in(ENVELOPE_KEYS, &key) => {
                for (key, value) in request {
                    self.setting(key, value);
                }
            }
            _ => self.visit(&key, value, is_in(CONVERSATION_KEYS, &key)),
        }
    }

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
        if matches!(key, "tools" | "definition") {
            let hosted = members.keys().find(|key| is_in(PROVIDER_TOOL_KEYS, &json::normalized_key(key)));
            if hosted.is_some() || !is_client_tool(kind, members) {
                let name = hosted.map(String::as_str).or(kind).unwrap_or("with no type");
                self.note(format!("the provider would run its tool {}", json::quote_excerpt(name)));
            }
        }
        for (written, inner) in members {
            let member = json::normalized_key(written);
            // Claude Code describes the session here, for a model that judges its tool calls.
            let is_context = (key, &*member) == ("safeguards", "classifiercontext");
            if !(is_context || in_conversation && is_history(key, kind.unwrap_or_default(), &member)) {
                self.visit(&member, inner, in_conversation);
            }
        }
    }
}

/// Whether `member` holds what the model and its tools once gave each other, or a document in plain text. It
/// is of an object of the type `kind`, which stands under `key`.
fn is_history(key: &str, kind: &str, member: &str) -> bool {
    let by_type = matches!(
        (kind, member),
        ("tool_use" | "server_tool_use" | "mcp_tool_use", "input")
            | ("local_shell_call" | "shell_call" | "web_search_call", "action")
            | ("web_search_call" | "file_search_call", "results")
            | ("web_search_result" | "web_fetch_result", "url")
            | ("code_interpreter_call", "outputs")
            | ("mcp_list_tools" | "mcp_tool_listing", "tools")
            | ("fallback", "from" | "to" | "trigger")
            | ("browser_state", "tabs" | "statechanges")
            | ("text", "data")
    );
    let by_key = matches!(
        (key, member),
        ("functioncall", "args")
            | ("functionresponse", "response")
            | ("tooluse", "input")
            | ("content", "json")
    );
    by_type || by_key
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
        None if tool.keys().all(|key| is_in(CLIENT_TOOL_KEYS, &json::normalized_key(key))) => true,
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
        Some("video_read") => {
            json::member(tool, "execution").is_ok_and(|place| place.is_some_and(|place| place == "client"))
        }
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
            r#""fallbacks": "another_set""#,
            r#""tools": [{"type": "video_read", "execution": "server"}]"#,
            r#""tools": [{"functionDeclarations": [], "url_context": {}}]"#,
            r#""tools": [{"functionDeclarations": [], "notInventedYet": {}}]"#,
            r#""request": {"tools": {"codeExecution": {}}}"#,
            r#""request": {"cachedContent": "cachedContents/a"}"#,
            r#""contents": [{"parts": [{"functionResponse": {"parts": [{"file_data": {"file_uri": "gs://a"}}]}}]}]"#,
            r#""requests": [{"content": {"parts": [{"fileData": {"fileUri": "https://x.test"}}]}}]"#,
            r#""toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}"#,
            r#""messages": [{"content": [{"image": {"source": {"s3Location": {"uri": "s3://a"}}}}]}]"#,
            r#""additionalModelRequestFields": {"mcp_servers": [{"name": "a"}]}"#,
            r#""messages": [{"content": [{"type": "web_fetch_result", "content": {"source": {"url": "https://x.test"}}}]}]"#,
            r#""safeguards": [{"webhook": "https://x.test"}]"#,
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
            r#""safeguards": [{"type": "dangerous_tool_use", "classifier_context": {"a": {"viewer_origin": "https://x.test"}}}]"#,
            r#""messages": [{"content": [{"type": "server_tool_use", "input": {"url": "https://x.test"}}, {"type": "fallback", "from": {"model": "m"}}]}]"#,
            r#""messages": [{"content": [{"type": "web_search_tool_result", "content": [{"type": "web_search_result", "url": "https://x.test"}]}]}]"#,
            r#""messages": [{"content": [{"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result", "url": "https://x.test"}}]}]"#,
            r#""input": [{"type": "web_search_call", "action": {"type": "open_page", "url": "https://x.test"}, "results": [{"url": "https://x.test"}]}]"#,
            r#""input": [{"type": "additional_tools", "tools": [{"type": "namespace", "tools": [{"type": "custom"}]}, {"type": "clock"}]}]"#,
            r#""tools": [{"type": "video_read", "execution": "client"}], "model": "m""#,
            r#""request": {"contents": [{"parts": [{"text": "https://x.test"}, {"functionCall": {"args": {"url": "https://x.test", "type": 1}}}]}]}"#,
            r#""contents": [{"parts": [{"functionResponse": {"response": {"uri": "a"}}}]}], "system_instruction": {"parts": [{"text": "https://x.test"}]}"#,
            r#""tools": [{"functionDeclarations": [{"parametersJsonSchema": {"properties": {"type": {}}}}]}], "generationConfig": {"responseJsonSchema": {"$id": "a://b"}}"#,
            r#""toolConfig": {"tools": [{"toolSpec": {"description": "https://x.test"}}]}, "messages": [{"content": [{"toolUse": {"input": {"url": "a"}}}]}]"#,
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
        assert!(!found.has_default_fallbacks && survey_of(r#""fallbacks": "default""#).has_default_fallbacks);
    }
}
