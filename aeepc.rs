fn main() -> std::process::ExitCode {
    aee_compiler::main()
}
