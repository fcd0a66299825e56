//! Finds this process's own cgroups in the file system, from /proc/self/cgroup and /proc/self/mountinfo.
//!
//! A host may have v1 hierarchies, the v2 ("unified") one, or both.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroups};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

/// The controllers that we make cgroups in.
const USED: [&str; 5] = ["memory", "cpu", "pids", "cpuacct", "cpuset"];

/// A cgroup hierarchy, and this process's place in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Hierarchy {
    /// The controllers that are bound to a v1 hierarchy. The list is empty for v2.
    pub controllers: Vec<String>,
    /// The mount point. It is `None` for a mount of our own, which is attached nowhere.
    pub mount: Option<PathBuf>,
    /// The directory of the cgroup that this process is in.
    pub own_cgroup: PathBuf,
}

/// The cgroup hierarchies that this process can see.
#[derive(Debug, Default)]
pub struct Hierarchies {
    /// The hierarchies in which we could make cgroups.
    pub useful: Vec<Hierarchy>,
    /// The mount point of every cgroup file system, whether or not it is useful.
    pub mounts: Vec<PathBuf>,
    own_mount: Option<OwnedFd>,
}

impl Hierarchy {
    pub fn is_unified(&self) -> bool {
        self.controllers.is_empty()
    }
}

impl Hierarchies {
    pub fn read() -> Self {
        let text = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self::parse(&text("/proc/self/cgroup"), &text("/proc/self/mountinfo"))
    }

    pub fn parse(membership: &str, mountinfo: &str) -> Self {
        let mounts = mountinfo.lines().filter(|line| line.contains(" - cgroup"));
        let mounts: Vec<_> = mounts.filter_map(|line| MountInfo::from_line(line).ok()).collect();
        let memberships =
            ProcessCGroups::from_buf_read(membership.as_bytes()).map(|all| all.0).unwrap_or_default();
        let useful = memberships.into_iter().filter_map(|member| {
            let shows = |mount: &&MountInfo| match member
                .controllers
                .iter()
                .find(|name| USED.contains(&name.as_str()))
            {
                Some(name) => mount.super_options.contains_key(name),
                None => member.hierarchy == 0 && mount.fs_type == "cgroup2",
            };
            // A mount may show only a subtree, and in a cgroup namespace either path may climb out.
            let (mount, own) = mounts.iter().rev().filter(shows).find_map(|mount| {
                let below = Path::new(&member.pathname).strip_prefix(&mount.root).ok()?;
                let descends = below.components().all(|part| matches!(part, Component::Normal(_)));
                descends.then(|| (mount.mount_point.clone(), mount.mount_point.iter().chain(below).collect()))
            })?;
            Some(Hierarchy { controllers: member.controllers, mount: Some(mount), own_cgroup: own })
        });
        Self {
            useful: useful.collect(),
            mounts: mounts.into_iter().map(|mount| mount.mount_point).collect(),
            own_mount: None,
        }
    }

    /// Mounts this process's own v2 cgroup if no mount shows it, as under `ip netns exec`. Without the right
    /// to mount, this does nothing.
    pub fn mount_unified(&mut self) {
        if self.unified().is_some() {
            return;
        }
        // Outside a cgroup namespace, a new mount would reset the options of the host's.
        let mount = || -> std::io::Result<_> {
            aee_sys::unshare_cgroups()?;
            let context = fsopen("cgroup2", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
        };
        self.own_mount =
            std::thread::Builder::new().spawn(mount).ok().and_then(|thread| thread.join().ok()?.ok());
        if let Some(mount) = &self.own_mount {
            let own_cgroup = format!("/proc/self/fd/{}", mount.as_raw_fd()).into();
            self.useful.push(Hierarchy { controllers: Vec::new(), mount: None, own_cgroup });
        }
    }

    pub fn unified(&self) -> Option<&Hierarchy> {
        self.useful.iter().find(|hierarchy| hierarchy.is_unified())
    }

    /// Returns the v1 hierarchy that has this controller.
    pub fn v1_with(&self, controller: &str) -> Option<&Hierarchy> {
        self.useful.iter().find(|hierarchy| hierarchy.controllers.iter().any(|name| name == controller))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(root: &str, at: &str, kind: &str, options: &str) -> String {
        format!("30 20 0:26 {root} {at} rw,nosuid shared:9 - {kind} {kind} rw,{options}\n")
    }

    fn own(hierarchy: Option<&Hierarchy>) -> Option<&str> {
        hierarchy?.own_cgroup.to_str()
    }

    #[test]
    fn a_hybrid_host_has_each_controller_where_it_is_bound() {
        let mounts = [
            mount("/", "/cg/cpuset", "cgroup", "cpuset"),
            mount("/", "/cg/cpu,cpuacct", "cgroup", "cpu,cpuacct"),
            mount("/", "/cg/systemd", "cgroup", "name=systemd"),
            mount("/", "/cg/unified", "cgroup2", "nsdelegate"),
        ];
        let found = Hierarchies::parse(
            "3:cpuset:/s\n2:cpu,cpuacct:/a:b\n1:name=systemd:/x\n0::/user.slice\n",
            &mounts.concat(),
        );
        assert_eq!(own(found.v1_with("cpu")), Some("/cg/cpu,cpuacct/a:b"));
        assert_eq!(own(found.v1_with("memory")), None);
        assert_eq!(own(found.unified()), Some("/cg/unified/user.slice"));
        assert_eq!((found.useful.len(), found.mounts.len()), (3, 4));
    }

    #[test]
    fn a_container_sees_only_its_subtree() {
        let subtree = mount("/docker/1f", "/cg/memory", "cgroup", "memory");
        let memory = |path: &str| Hierarchies::parse(&format!("4:memory:{path}\n"), &subtree);
        assert_eq!(own(memory("/docker/1f").v1_with("memory")), Some("/cg/memory"));
        assert_eq!(own(memory("/docker/1f/job").v1_with("memory")), Some("/cg/memory/job"));
        assert_eq!(own(memory("/docker/1f2").v1_with("memory")), None);
        for (path, root) in [("/../other", "/"), ("/", "/../..")] {
            assert_eq!(
                own(Hierarchies::parse(&format!("0::{path}\n"), &mount(root, "/cg", "cgroup2", "x"))
                    .unified()),
                None
            );
        }
    }
}
