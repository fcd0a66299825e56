fn main() -> std::process::ExitCode {
    aee_benchmark_suite::main()
}
