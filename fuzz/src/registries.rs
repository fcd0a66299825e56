//! Fuzzes what is read of Go's and Maven's registries: the paths of requests, their lists, and POMs.

use aee_plan::RegistryKind::{Go, Maven};
use aee_registries::{ListFormat, Pom, RegistryRequest, WantedKind};

/// Checks that a composed request is for the very path that was asked for, that no list causes a panic, and
/// that a POM cannot lead the gateway outside the folder of the release that it names.
pub fn composed(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for line in text.lines() {
        let path: Vec<_> = line.split('/').collect();
        let request = RegistryRequest {
            base: &[],
            path: &path,
            inside: Some(&path),
            is_on_registry_host: true,
            accept: "",
        };
        for wanted in
            [Go, Maven].into_iter().filter_map(|kind| aee_registries::registry(kind).recognise(&request))
        {
            if let WantedKind::Composed(composed) = wanted.kind {
                assert_eq!(composed.path, path);
                assert_eq!(wanted.version.is_some(), composed.version.is_some());
            }
        }
    }
    for format in ListFormat::ALL {
        let _ = format.entries(&text);
    }
    if let Ok(pom) = Pom::parse(&text) {
        for name in Pom::needs(&[&pom]).iter().flat_map(|need| need.page(&[]).path) {
            assert!(!name.is_empty() && !name.starts_with('.') && !name.contains(['/', '?', '%']), "{name}");
        }
    }
}
