use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

/// Lays out a home, and returns what `tool` needs in it. An entry is `DIRECTORY/`, `LINK -> TARGET`, or
/// `PROGRAM` with an optional `#!` line after a space. `~` stands for the home.
fn needs(path: &str, entries: &[&str]) -> Vec<String> {
    let top = tempfile::tempdir().unwrap();
    let home = top.path().canonicalize().unwrap().join("home");
    let expand = |text: &str| text.replace('~', home.to_str().unwrap());
    for entry in entries.iter().map(|entry| expand(entry)) {
        let (name, rest) = entry.split_once(' ').unwrap_or((&entry, ""));
        std::fs::create_dir_all(name.rsplit_once('/').unwrap().0).unwrap();
        if let Some(target) = rest.strip_prefix("-> ") {
            symlink(target, name).unwrap();
        } else if !name.ends_with('/') {
            std::fs::write(name, rest).unwrap();
            let mode = if name.ends_with("key") { 0o600 } else { 0o755 };
            std::fs::set_permissions(name, PermissionsExt::from_mode(mode)).unwrap();
        }
    }
    let search = Search { path: expand(path).into(), workspace: home.join("project"), home: home.clone() };
    let paths = search.installed("tool").paths;
    let outermost = paths.iter().filter(|path| !path.ancestors().skip(1).any(|above| paths.contains(above)));
    outermost.map(|path| path.strip_prefix(&home).unwrap().to_str().unwrap().to_owned()).collect()
}

#[test]
fn a_package_of_npm_comes_with_its_node_and_without_the_settings_of_either() {
    let entries = [
        "~/.nvm/v22/bin/node",
        "~/.nvm/v22/lib/",
        "~/.nvm/v22/etc/npmrc",
        "~/.npm-global/bin/tool -> ../lib/node_modules/@a/tool/cli.js",
        "~/.npm-global/lib/node_modules/@a/tool/cli.js #!/usr/bin/env -S node --quiet",
    ];
    let found = needs("~/.npm-global/bin:~/.nvm/v22/bin", &entries);
    assert_eq!(found, [".npm-global/bin", ".npm-global/lib", ".nvm/v22/bin", ".nvm/v22/lib"]);
}

#[test]
fn a_tool_of_uv_comes_with_its_environment_and_its_python() {
    let entries = [
        "~/.local/bin/tool -> ~/.local/share/uv/tools/t/bin/tool",
        "~/.local/bin/other",
        "~/.local/share/uv/tools/t/bin/tool #!~/.local/share/uv/tools/t/bin/python",
        "~/.local/share/uv/tools/t/bin/python -> ~/.local/share/uv/python/3/bin/python3",
        "~/.local/share/uv/tools/t/lib/",
        "~/.local/share/uv/python/3/bin/python3",
        "~/.local/share/uv/python/3/lib/",
    ];
    let found = needs("~/.local/bin", &entries).join(" ").replace(".local/share/uv/", "");
    assert_eq!(found, ".local/bin/tool python/3/bin python/3/lib tools/t/bin tools/t/lib");
}

#[test]
fn the_launchers_of_pip_and_pnpm_come_with_their_packages() {
    let entries =
        ["~/.local/bin/tool #!/absent/python3", "~/.local/lib/python3/site-packages/", "~/.local/share/"];
    assert_eq!(needs("~/.local/bin", &entries), [".local/bin/tool", ".local/lib/python3/site-packages"]);
    assert_eq!(
        needs("~/pnpm", &["~/pnpm/tool", "~/pnpm/global/", "~/pnpm/store/"]),
        ["pnpm/global", "pnpm/tool"]
    );
}

#[test]
fn a_home_is_never_an_installation() {
    assert_eq!(needs("~/bin", &["~/bin/tool", "~/lib/", "~/src/"]), ["bin/tool"]);
    assert_eq!(needs("~/a/bin", &["~/a/bin/tool", "~/a/lib/", "~/a/share -> ~"]), ["a/bin", "a/lib"]);
}

#[test]
fn what_the_project_holds_is_passed_over_and_only_a_program_is_an_interpreter() {
    let entries = ["~/project/bin/tool -> ~/other/tool", "~/other/tool", "~/bin/tool #!~/key", "~/key"];
    assert_eq!(needs("bin:~/project/bin:~/bin", &entries), ["bin/tool"]);
    assert!(needs("~/bin", &["~/bin/tool -> ~/project/tool", "~/project/tool"]).is_empty());
}
