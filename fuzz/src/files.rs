//! Fuzzes the parsers of what the shim reads in a workspace: lockfiles, pins and git's files.

use aee_gateway::PinFile;
use aee_plan::RegistryKind::{self, Npm, Pip};
use aee_registries::Lock;

use crate::{split_label, with_temporary_file};

/// Checks that a lockfile pins each download that it lists, and reads the same when it is saved on Windows.
pub fn lockfile(input: &[u8]) {
    let Some((name, text)) = split_label(input) else { return };
    let kind = match name {
        "bun.lock" | "pnpm-lock.yaml" | "yarn.lock" => Npm,
        "uv.lock" => Pip,
        _ if let Some(kind) = RegistryKind::ALL.iter().find(|kind| kind.row().usual_lockfile == name) => {
            *kind
        }
        _ => return,
    };
    let read = |text: &[u8]| {
        let lock = with_temporary_file(name, text, |path| Lock::read(path, kind)).ok()?;
        for (_, package, version) in &lock.downloads {
            assert!(kind == Pip || lock.holds(package, Some(version)));
        }
        let mut downloads = lock.downloads.clone();
        downloads.sort();
        Some((lock.holds("a", Some("1.0.0")), downloads))
    };
    let clean = read(text);
    if let Some(text) = str::from_utf8(text).ok().filter(|text| !text.contains('\r')) {
        let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(read(from_windows.as_bytes()), clean);
    }
}

/// Checks that pins read the same once they are written, also on Windows, and that the text hides nothing.
pub fn pins(input: &[u8]) {
    let Ok(file) = PinFile::parse(input) else { return };
    let text = file.to_text().unwrap();
    assert!(!text.contains(|c| c != '\n' && aee_plan::is_hidden(c)), "{text:?}");
    for saved in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
        assert_eq!(PinFile::parse(saved.as_bytes()).unwrap(), file);
    }
}

/// Checks that keys in git's configuration come out as lower-case ASCII, and that no index causes a panic.
pub fn git(input: &[u8]) {
    let (entries, _) = aee_files::parse_git_config(&String::from_utf8_lossy(input));
    assert!(entries.iter().all(|entry| entry.key.is_ascii() && !entry.key.contains(char::is_uppercase)));
    aee_files::staged(input);
}
