#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: aee_runtime_shim::ErasingAllocator = aee_runtime_shim::ErasingAllocator;

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    aee_runtime_shim::main()
}

#[cfg(not(target_os = "linux"))]
fn main() -> std::process::ExitCode {
    eprintln!(
        "aee-shim needs Linux: run it in a Linux virtual machine, a container or WSL 2. aeepc works here."
    );
    std::process::ExitCode::from(125)
}
