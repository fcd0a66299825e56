fn main() -> std::process::ExitCode {
    aee_runtime_shim::main()
}
