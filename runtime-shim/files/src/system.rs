//! Makes the files that the sandbox supplies itself, so that everyday tools work unchanged: the links in
//! /dev, the resolver's configuration, and copies of some of the host's settings.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, OWN_ADDRESSES};
use aee_plan::printable;
use rustix::fs::FileType;

use crate::io_faults::IoFault;
use crate::layout::PathNeeds;
use crate::links::{kind_of, try_resolve};
use crate::{Controls, Supplied};

/// The files that configure name resolution. The sandbox gets its own, and keeps only the host's names for
/// loopback.
const NAME_FILES: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"];

/// Adds those files, and the ones that `controls` supplies, to `needs`.
pub fn supply(
    needs: &mut BTreeMap<PathBuf, PathNeeds>,
    home: &Path,
    controls: &Controls,
) -> Result<(), IoFault> {
    let mut put = |path: &Path, what: MountKind, stand_in: bool| {
        let at = needs.entry(path.to_owned()).or_default();
        (at.supply, at.stand_in) = (Some(what), stand_in);
    };
    let links = [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
        ("/dev/ptmx", "pts/ptmx"),
        ("/etc/mtab", "/proc/self/mounts"),
    ];
    for (path, target) in links {
        put(path.as_ref(), MountKind::Link(target.into()), false);
    }

    // Every other name must reach the gateway as it was typed: no host table, search list or other service.
    let [resolver, _] = OWN_ADDRESSES;
    let texts = [
        loopback_names(&std::fs::read("/etc/hosts").unwrap_or_default(), &controls.gateway_names),
        format!("nameserver {resolver}\nsearch .\n"),
        "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n".to_owned(),
    ];
    for (path, text) in NAME_FILES.into_iter().zip(texts) {
        put(path.as_ref(), MountKind::File(text.into_bytes().into()), false);
    }
    for (path, bytes) in ssh_includes()?.into_iter().chain(account(home)?) {
        put(&path, MountKind::File(bytes.into()), true);
    }
    for Supplied { path, bytes, stand_in } in &controls.supplied {
        put(path, MountKind::File(bytes.clone()), *stand_in);
    }
    for (path, bytes) in &controls.offered {
        let at = needs.entry(path.clone()).or_default();
        (at.supply, at.is_offered) = (Some(MountKind::File(bytes.clone().into())), true);
    }
    for special in ["/", "/dev", "/proc"] {
        needs.entry(special.into()).or_default().kind = Some(FileType::Directory);
    }
    Ok(())
}

/// Returns the sandbox's `/etc/hosts`: the host's names for loopback, and then the names that every machine
/// has.
fn loopback_names(hosts: &[u8], gateway_names: &BTreeSet<String>) -> String {
    let machine = printable(&rustix::system::uname().nodename().to_string_lossy());
    let usual = format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {machine}");
    let hosts = String::from_utf8_lossy(hosts);
    let mut text = String::new();
    let mut known = BTreeSet::new();
    for line in hosts.trim_start_matches('\u{feff}').lines().chain(usual.lines()) {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(address) = words.next().and_then(|word| word.parse().ok()).filter(IpAddr::is_loopback)
        else {
            continue;
        };
        let is_kept = |name: &&str| {
            let name = name.trim_end_matches('.').to_ascii_lowercase();
            let is_usual = usual.split_whitespace().any(|word| word.eq_ignore_ascii_case(&name));
            (is_usual || !gateway_names.contains(&name)) && known.insert((address.is_ipv6(), name))
        };
        let names: Vec<_> = words.filter(is_kept).collect();
        if !names.is_empty() {
            text += &format!("{address} {}\n", names.join(" "));
        }
    }
    text
}

/// Returns copies of the files that ssh's configuration includes. Inside, root's files seem to belong to
/// nobody, and ssh refuses to include such a file. A copy belongs to the user.
fn ssh_includes() -> Result<Vec<(PathBuf, Vec<u8>)>, IoFault> {
    let listed =
        std::fs::read_dir("/etc/ssh/ssh_config.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let mut copies = Vec::new();
    for path in listed.chain(["/etc/crypto-policies/back-ends/openssh.config".into()]) {
        if let Ok(bytes) = std::fs::read(&path)
            && let Some((directory, name)) = path.parent().zip(path.file_name())
        {
            copies.push((try_resolve(directory)?.path.join(name), bytes));
        }
    }
    Ok(copies)
}

/// Returns `/etc/passwd` with a line for this user, if it lacks one. A user whom only a directory service
/// knows has no name inside, and ssh and git refuse to work for such a user.
fn account(home: &Path) -> Result<Option<(PathBuf, Vec<u8>)>, IoFault> {
    let path = Path::new("/etc/passwd");
    let (uid, gid) = (rustix::process::geteuid().as_raw().to_string(), rustix::process::getegid().as_raw());
    let Ok(known) = std::fs::read_to_string(path) else { return Ok(None) };
    if kind_of(path)? != Some(FileType::RegularFile)
        || known.lines().any(|line| line.split(':').nth(2) == Some(&uid))
    {
        return Ok(None);
    }
    let field = |text: &str| printable(text).replace(':', "_");
    let name = field(&std::env::var("USER").unwrap_or_else(|_| "user".to_owned()));
    let entry = format!("{name}:x:{uid}:{gid}::{}:/bin/sh", field(&home.to_string_lossy()));
    Ok(Some((path.to_owned(), format!("{}\n{entry}\n", known.trim_end()).into())))
}

/// Returns the host's Unix sockets that have a path. Where Landlock is too old to govern them, those inside a
/// grant are masked.
pub fn host_sockets() -> Result<Vec<PathBuf>, IoFault> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let paths = table.lines().filter_map(|line| line.get(line.find(" /")? + 1..));
    let unique: std::collections::BTreeSet<_> = paths.collect();
    let mut sockets = Vec::new();
    for path in unique {
        let found = try_resolve(path.as_ref())?;
        if found.kind == Some(FileType::Socket) {
            sockets.push(found.path);
        }
    }
    Ok(sockets)
}
