//! The steps for kernels whose Landlock holds less than the one that the tests run on.

#![cfg(test)]

use std::os::unix::net::UnixListener;
use std::path::Path;

use aee_confine::MountKind;
use aee_files::{Controls, Kernel, Places, resolve_files};
use aee_plan::{Access, Anchor, Effect, FileRule, Files, Origin, Pattern, Segment};

fn allow(access: Access, names: &[&str]) -> FileRule {
    let path = Pattern {
        anchor: Anchor::Workspace,
        segments: names.iter().map(|name| Segment::Name((*name).into())).collect(),
    };
    FileRule::new(Origin::default(), Effect::Allow, access, vec![path])
}

fn step(workspace: &Path, rules: &[FileRule], landlock_abi: u32, name: &str) -> Option<MountKind> {
    let files = Files { rules: rules.to_vec(), directories: Vec::new() };
    let places = Places::new(workspace.to_owned(), "/nonexistent".into());
    let resolved = resolve_files(
        &files,
        places,
        &Controls::default(),
        Kernel { landlock_abi, has_listener: true },
        &mut Default::default(),
    )
    .unwrap();
    resolved.steps.into_iter().find(|step| step.path == workspace.join(name)).map(|step| step.what)
}

#[test]
fn a_host_socket_in_a_grant_is_masked_where_landlock_cannot_refuse_it() {
    let directory = tempfile::tempdir().unwrap();
    let workspace = directory.path().canonicalize().unwrap();
    let _sockets = ["open", "shut"].map(|name| UnixListener::bind(workspace.join(name)).unwrap());
    let rules = [allow(Access::FILE, &[]), allow(Access::SOCKET, &["open"])];
    for abi in 0..=8 {
        assert_eq!(
            [step(&workspace, &rules, abi, "open"), step(&workspace, &rules, abi, "shut")],
            [None, Some(MountKind::Mask)]
        );
    }
    assert_eq!(
        [step(&workspace, &rules, 9, "open"), step(&workspace, &rules, 9, "shut")],
        [Some(MountKind::Unchanged), None]
    );
}

#[test]
fn without_landlock_a_mount_holds_exec() {
    let directory = tempfile::tempdir().unwrap();
    let (workspace, rules) = (directory.path().canonicalize().unwrap(), [allow(Access::READ, &[])]);
    for (abi, no_exec) in [(0, true), (1, false)] {
        assert_eq!(
            step(&workspace, &rules, abi, ""),
            Some(MountKind::Bind { read_only: true, no_exec, devices: false })
        );
    }
}
