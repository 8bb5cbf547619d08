//! The `stackweave` command.

fn main() -> std::process::ExitCode {
    stackweave::cli::main()
}
