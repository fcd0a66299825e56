//! Builds the arguments that make bubblewrap mount a root like aee's, so that start-up is compared fairly.

use std::path::Path;

/// Returns one option for each mount in `mountinfo`, which is an aee sandbox's `/proc/self/mountinfo`.
pub fn same_mounts(mountinfo: &str) -> Vec<String> {
    let mut arguments = Vec::new();
    for line in mountinfo.lines() {
        let fields: Vec<_> = line.split(' ').collect();
        let [_, _, _, source, path, options, .., kind, name, _] = fields[..] else { continue };
        let path = &path.replace("\\040", " ");
        let words = match (kind, name) {
            // Bubblewrap's --dev brings its own devices and terminals.
            _ if path == "/" || (path.starts_with("/dev/") && path != "/dev/shm") => continue,
            _ if path == "/dev" => vec!["--dev", path],
            ("proc", _) => vec!["--proc", path],
            ("tmpfs", "aee") if source == "/mask-file" || Path::new(path).is_file() => {
                vec!["--ro-bind", "/dev/null", path]
            }
            ("tmpfs", "aee") => vec!["--tmpfs", path],
            _ => vec![if options.starts_with("ro") { "--ro-bind" } else { "--bind" }, path, path],
        };
        arguments.extend(words.into_iter().map(str::to_owned));
    }
    [arguments, links()].concat()
}

/// Returns the fewest mounts that a person would write by hand: all of `/etc`, and nothing protected.
pub fn few_mounts(workspace: &Path) -> Vec<String> {
    let system = "--ro-bind /usr /usr --ro-bind /etc /etc --proc /proc --dev /dev --tmpfs /tmp --bind";
    let workspace = workspace.to_string_lossy();
    system.split(' ').chain([&*workspace, &*workspace]).map(str::to_owned).chain(links()).collect()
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
