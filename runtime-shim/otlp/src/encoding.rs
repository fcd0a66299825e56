//! Writes an `ExportLogsServiceRequest` in OTLP's JSON encoding, and reads the collector's answer.
//!
//! A log record's body is the audit log's line, byte for byte, so the collector's copy can be verified. Its
//! attributes repeat the fields that one would search by.

use aee_audit::{RecordKind, StoredRecord};
use serde_json::{Value, json};

const NAME: &str = "aee";
const VERSION: &str = env!("CARGO_PKG_VERSION");
// These are values of OTLP's `SeverityNumber`, with their names.
const INFO: (u8, &str) = (9, "INFO");
const WARN: (u8, &str) = (13, "WARN");
const NANOS_PER_MILLI: i64 = 1_000_000;

/// Each attribute of the resource, with the place of its value in any of the run's records.
const RESOURCE_ATTRIBUTES: [(&str, &str); 2] =
    [("service.instance.id", "/metadata/correlation_uid"), ("aee.sandbox", "/unmapped/aee/sandbox")];
const RECORD_ATTRIBUTES: [(&str, &str); 7] = [
    ("ocsf.class_uid", "/class_uid"),
    ("ocsf.type_uid", "/type_uid"),
    ("ocsf.action_id", "/action_id"),
    ("aee.sequence", "/metadata/sequence"),
    ("aee.request", "/unmapped/aee/request"),
    ("aee.rule", "/unmapped/aee/rule"),
    ("aee.message", "/message"),
];

/// Encodes lines of one run.
pub fn request(lines: &[Vec<u8>]) -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let fixed = [("service.name", NAME), ("service.version", VERSION), ("host.name", &host)];
    let mut resource = Vec::from_iter(fixed.iter().filter_map(|(key, text)| attribute(key, &json!(text))));
    if let Some(first) = lines.first().and_then(|line| StoredRecord::parse(line)) {
        resource.extend(attributes(&first, &RESOURCE_ATTRIBUTES));
    }
    let records = Vec::from_iter(lines.iter().filter_map(|line| log_record(line)));
    let scope_logs = json!({ "scope": { "name": NAME, "version": VERSION }, "logRecords": records });
    json!({ "resourceLogs": [{ "resource": { "attributes": resource }, "scopeLogs": [scope_logs] }] })
        .to_string()
}

fn log_record(line: &[u8]) -> Option<Value> {
    let record = StoredRecord::parse(line)?;
    let (severity, severity_name) = if record.kind() == RecordKind::Denied { WARN } else { INFO };
    // The encoding has each integer of 64 bits as a string.
    let time = record.time()?.saturating_mul(NANOS_PER_MILLI).to_string();
    Some(json!({
        "timeUnixNano": time,
        "observedTimeUnixNano": time,
        "severityNumber": severity,
        "severityText": severity_name,
        "body": { "stringValue": String::from_utf8_lossy(line) },
        "attributes": attributes(&record, &RECORD_ATTRIBUTES),
    }))
}

fn attributes(record: &StoredRecord, places: &[(&str, &str)]) -> Vec<Value> {
    places.iter().filter_map(|(key, pointer)| attribute(key, record.json().pointer(pointer)?)).collect()
}

fn attribute(key: &str, value: &Value) -> Option<Value> {
    let value = match value.as_i64() {
        Some(number) => json!({ "intValue": number.to_string() }),
        None => json!({ "stringValue": value.as_str()? }),
    };
    Some(json!({ "key": key, "value": value }))
}

/// Returns how many records an `ExportLogsServiceResponse` says were rejected.
pub fn rejected_records(response: &[u8]) -> u64 {
    let response: Value = serde_json::from_slice(response).unwrap_or_default();
    let count = response.pointer("/partialSuccess/rejectedLogRecords");
    count.and_then(|count| count.as_u64().or_else(|| count.as_str()?.parse().ok())).unwrap_or(0)
}
