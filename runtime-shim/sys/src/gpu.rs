//! The two NVML calls for memory limits, which are new in driver 615 and which nvml-wrapper lacks.
//!
//! They are looked up by name at run time, so an older driver only makes the cap unavailable.

use std::ffi::{CString, c_char, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nvml_wrapper::Device;

const NVML_SUCCESS: c_uint = 0;

/// NVML's `nvmlGetMemoryLimits_v1_t`. Its first three fields are `nvmlSetMemoryLimits_v1_t`.
#[repr(C)]
struct NvmlMemoryLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

type MemoryLimitsFn = unsafe extern "C" fn(*mut c_void, *mut NvmlMemoryLimits) -> c_uint;

/// Sets the hard limit on a device's memory for a v2 cgroup, and returns the one that the driver then
/// reports.
///
/// The soft limit stays 0: it reserves memory in the cgroups above, and outlives a cgroup that is removed.
pub fn cap_gpu_memory(device: &Device<'_>, cgroup: &Path, bytes: u64) -> Option<u64> {
    let path = CString::new(cgroup.as_os_str().as_bytes()).ok()?;
    let call = |name: &[u8], hard| {
        let mut limits = NvmlMemoryLimits { cgroup: path.as_ptr(), soft: 0, hard, used: 0 };
        // SAFETY: nvml.h gives both functions this signature, and `device` keeps the library loaded.
        let function = unsafe { device.nvml().lib().__library.get::<MemoryLimitsFn>(name) }.ok()?;
        // SAFETY: the handle is used only while `device` is borrowed.
        let handle = unsafe { device.handle() };
        // SAFETY: `limits` has the layout of either argument, and it and the path outlive the call.
        (unsafe { function(handle.cast(), &raw mut limits) } == NVML_SUCCESS).then_some(limits.hard)
    };
    call(b"nvmlDeviceSetMemoryLimits_v1\0", bytes)?;
    call(b"nvmlDeviceGetMemoryLimits_v1\0", u64::MAX)
}
