//! The `covey` binary.

fn main() -> std::process::ExitCode {
    covey_aggregator::cli::main(std::env::args_os().skip(1)).into()
}
