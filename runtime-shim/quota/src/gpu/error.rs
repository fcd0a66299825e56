//! Why the host's GPUs could not be listed, or their use measured.
//!
//! Each message is a clause, which a caller puts into a sentence such as a limit's note in `doctor`.

use std::path::PathBuf;

/// Why there is no GPU to give out, or no way to enforce a limit on one.
///
/// An error of NVML's is kept as its text, since one failure to load it is cloned for each limit.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GpuError {
    #[error("no NVIDIA driver is installed ({0})")]
    NoDriver(String),
    #[error("the NVIDIA driver does not answer: {0}")]
    DriverInit(String),
    #[error("the NVIDIA driver cannot list its GPUs: {0}")]
    DeviceList(String),
    #[error("the NVIDIA driver lists no GPU")]
    NoDevice,
    #[error("the NVIDIA driver does not list the GPU that is granted")]
    GrantedDeviceUnlisted,
    #[error("{} is granted, and only the use of NVIDIA's own devices can be measured", .0.display())]
    NotNvidia(PathBuf),
    /// The thread that calls NVML could not be started.
    #[error("{0}")]
    Thread(String),
    #[error("NVML does not answer")]
    TimedOut,
    #[error("NVML cannot report each process's use: {0}")]
    NoUsage(String),
    #[error("pausing takes a v2 cgroup or ptrace, and this user has neither")]
    CannotPause,
}
