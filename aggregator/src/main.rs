//! The `covey` binary.

fn main() -> std::process::ExitCode {
    covey_aggregator::cli::main()
}
