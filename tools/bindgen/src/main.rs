//! Runs wasm-bindgen as a library, so that `Cargo.lock` keeps its version matched to the SDK's.

mod order;

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [module, folder] = args.as_slice() else {
        bail!("usage: covey-bindgen MODULE.wasm FOLDER");
    };
    Bindgen::new()
        .input_path(module)
        .out_name("covey")
        .web(true)?
        .typescript(true)
        .remove_name_section(true)
        .omit_default_module_path(true)
        .generate(folder)?;
    let written = Path::new(folder).join("covey_bg.wasm");
    Ok(fs::write(&written, order::sort_functions(&fs::read(&written)?)?)?)
}
