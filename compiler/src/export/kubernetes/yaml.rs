//! Writes a Kubernetes object as a YAML document.

use serde_json::Value;
use yaml_rust2::{EmitError, Yaml, YamlEmitter};

pub fn document(object: &Value) -> Result<String, EmitError> {
    let mut text = String::new();
    YamlEmitter::new(&mut text).dump(&to_yaml(object))?;
    Ok(text + "\n")
}

/// Converts JSON to YAML. Kubernetes reads YAML 1.1, where `y` and `1_0` are not strings, so everything but a
/// plain word is written as in JSON.
fn to_yaml(value: &Value) -> Yaml {
    let is_word = |text: &str| {
        text.len() > 1
            && text.starts_with(char::is_alphabetic)
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c))
    };
    let escape = |c: char| if aee_lang::is_hidden(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    match value {
        Value::Array(items) => Yaml::Array(items.iter().map(to_yaml).collect()),
        Value::Object(fields) => Yaml::Hash(
            fields.iter().map(|(key, field)| (Yaml::String(key.clone()), to_yaml(field))).collect(),
        ),
        Value::String(text) if is_word(text) => Yaml::String(text.clone()),
        // The emitter writes a `Real` as it stands.
        other => Yaml::Real(other.to_string().chars().map(escape).collect()),
    }
}
