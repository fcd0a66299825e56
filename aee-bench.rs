#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    aee_benchmark_suite::main()
}

#[cfg(not(target_os = "linux"))]
fn main() -> std::process::ExitCode {
    eprintln!(
        "aee-bench needs Linux: run it in a Linux virtual machine, a container or WSL 2. aeepc works here."
    );
    std::process::ExitCode::from(2)
}
