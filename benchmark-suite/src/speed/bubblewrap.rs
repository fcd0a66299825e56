//! Builds the arguments that make bubblewrap the baseline for start-up.

use std::path::Path;

/// Returns the options that a person would write by hand: the system to read, the workspace, and a few masks.
pub fn plain(workspace: &Path) -> Vec<String> {
    let system = "--unshare-all --ro-bind /usr /usr --ro-bind /etc /etc --proc /proc --dev /dev --tmpfs /tmp";
    let at = |name: &str| workspace.join(name).to_string_lossy().into_owned();
    let mount = |how: &str, from: String, name: &str| [how.to_owned(), from, at(name)];
    let own = [
        mount("--bind", at(""), ""),
        mount("--ro-bind", at(".git/hooks"), ".git/hooks"),
        mount("--ro-bind", at(".git/config"), ".git/config"),
        mount("--ro-bind", "/dev/null".to_owned(), ".env"),
    ];
    system.split(' ').map(str::to_owned).chain(own.into_iter().flatten()).chain(links()).collect()
}

/// Returns the options that recreate `/bin`, `/sbin` and the library directories, as links where the host has
/// links.
fn links() -> Vec<String> {
    let option = |path: &str| match std::fs::read_link(path) {
        Ok(target) => ["--symlink", &target.to_string_lossy(), path].map(str::to_owned),
        Err(_) => ["--ro-bind-try", path, path].map(str::to_owned),
    };
    ["/bin", "/sbin", "/lib", "/lib64"].into_iter().flat_map(option).collect()
}
