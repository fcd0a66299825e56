//! Fuzzes the parsers of AWS's settings, and of the list of objects in a deletion.

/// Checks that no setting has a line break, by which it could add another to the sandbox's copy, and that each
/// deleted object is in its bucket.
pub fn settings_and_deletions(input: &[u8]) {
    let sections = aee_settings::aws_sections(&String::from_utf8_lossy(input)).unwrap_or_default();
    for (name, value) in sections.values().flatten() {
        assert!(!name.contains(['\n', '\r']) && !value.contains(['\n', '\r']), "{name}: {value}");
    }
    for name in aee_gateway::fuzzing::deleted_objects(input).into_iter().flatten() {
        assert!(
            name.starts_with("bucket/") && name.split('/').all(|part| !["", ".", ".."].contains(&part)),
            "{name}"
        );
    }
}
