//! Advises the user when the kernel refuses a step of the set-up. The advice is chosen by errno, never by
//! message text.

use aee_confine::Failure;
use rustix::io::Errno;

/// Returns the lines that say what to do about `failure`.
pub fn for_failure(failure: &Failure) -> Vec<String> {
    let setting =
        |name: &str| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let refused = matches!(failure.errno(), Errno::PERM | Errno::ACCESS);
    let advice = match failure.errno() {
        _ if failure.is_of_directory() => {
            "the sandbox has no capabilities, so the directory's permissions must admit this user"
        }
        _ if refused && setting("apparmor_restrict_unprivileged_userns").trim() == "1" => {
            return apparmor("AppArmor restricts user namespaces here;");
        }
        _ if refused && setting("unprivileged_userns_clone").trim() == "0" => {
            "user namespaces are switched off; as root, run: sysctl -w kernel.unprivileged_userns_clone=1"
        }
        Errno::NOSPC | Errno::USERS if failure.is_of_namespaces() => {
            "the limit on user namespaces, or on another kind, is zero or used up; as root, raise user.max_user_namespaces \
             and the other user.max_*_namespaces with sysctl"
        }
        Errno::NOSPC => {
            "a kernel limit is used up; name whole directories in the policy, or raise fs.mount-max with sysctl"
        }
        Errno::INVAL if failure.is_of_namespaces() => {
            "this kernel was built without user namespaces or another kind; use one that has them"
        }
        Errno::NOSYS => {
            "the kernel lacks this call, or a container's seccomp profile hides it; aee needs Linux 5.13 or later"
        }
        Errno::LOOP | Errno::NOTDIR => {
            "a link or file stands in that path, left in a cache or made during the launch; remove it and try again"
        }
        _ if refused => {
            "the host does not let this user set up user namespaces and mounts; in a container, allow them in its seccomp and \
             AppArmor profiles, or run aee-shim outside it; `aee-shim doctor` shows what this host offers"
        }
        _ => "`aee-shim doctor` shows what this host offers",
    };
    vec![advice.to_owned()]
}

/// Like `for_failure`, but always includes the AppArmor profile, since a container may hide the sysctl that
/// shows the need for it.
pub fn for_namespaces(failure: &Failure) -> Vec<String> {
    let advice = for_failure(failure);
    let profile = if advice.len() > 1 {
        Vec::new()
    } else {
        apparmor("if AppArmor restricts user namespaces, as on Ubuntu 24.04:")
    };
    [advice, profile].concat()
}

/// Returns instructions for an AppArmor profile that lets the shim make user namespaces.
fn apparmor(lead: &str) -> Vec<String> {
    let program = std::env::current_exe().unwrap_or_else(|_| "/usr/local/bin/aee-shim".into());
    vec![
        format!(
            "{lead} as root, save these two lines as /etc/apparmor.d/aee-shim and run: systemctl reload apparmor"
        ),
        "  abi <abi/4.0>,".to_owned(),
        format!(
            "  profile aee-shim {} flags=(unconfined) {{ userns, }}",
            aee_plan::quote(&program.to_string_lossy())
        ),
    ]
}
