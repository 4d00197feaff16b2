//! Copies the shaders without their comments and indentation, which a page would download.

use std::path::PathBuf;
use std::{env, fs, io};

const SHADERS: &str = "src/gpu/shaders";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={SHADERS}");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for file in fs::read_dir(SHADERS)? {
        let file = file?;
        if file.path().extension().is_some_and(|ending| ending == "wgsl") {
            let text = fs::read_to_string(file.path())?;
            // WGSL has no strings, so two slashes always begin a comment.
            let code = text.lines().map(|line| line.split("//").next().unwrap_or(line).trim());
            let lines: Vec<&str> = code.filter(|line| !line.is_empty()).collect();
            fs::write(folder.join(file.file_name()), lines.join("\n") + "\n")?;
        }
    }
    Ok(())
}
