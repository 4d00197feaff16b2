//! Makes the linked wasm module into the files that a page loads, and writes their JavaScript glue.
//!
//! wasm-bindgen runs as a library, so that `Cargo.lock` keeps its version matched to the SDK's.

mod merge;
mod order;
mod parts;
mod traps;

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use walrus::ModuleConfig;
use wasm_bindgen_cli_support::Bindgen;
use wasmparser::{Parser, Payload};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [module, folder] = args.as_slice() else {
        bail!("usage: covey-bindgen MODULE.wasm FOLDER");
    };
    let folder = Path::new(folder);
    fs::create_dir_all(folder)?;
    let input = fs::read(module)?;
    // The module of the test vectors has no relocations, and so no parts.
    let is_relocations =
        |payload| matches!(payload, Ok(Payload::CustomSection(own)) if own.name() == "reloc.CODE");
    let has_parts = Parser::new(0).parse_all(&input).any(is_relocations);
    let modules = match has_parts {
        true => parts::split(&traps::replace_panics(&input)?, folder)?,
        false => [(parts::CORE, input)].into(),
    };
    for (name, mut bytes) in modules {
        if name == parts::CORE {
            bytes = bind(bytes, folder)?;
        }
        fs::write(folder.join(format!("{name}.wasm")), order::sort_functions(&prune(&bytes)?)?)?;
    }
    Ok(())
}

/// Writes the glue, and gives the module that goes with it.
fn bind(bytes: Vec<u8>, folder: &Path) -> Result<Vec<u8>> {
    let mut output = Bindgen::new()
        .input_bytes("covey", bytes)
        .web(true)?
        .typescript(true)
        .omit_default_module_path(true)
        // The parts need the table.
        .keep_lld_exports(true)
        .generate_output()?;
    let mut glue = output.js().to_owned();
    // Each of these names has a hash in it, which does not compress, in the module and in the glue.
    let imports = output.wasm_mut().imports.iter_mut();
    for (index, import) in imports.filter(|one| one.name.starts_with("__wbg_")).enumerate() {
        let long = std::mem::replace(&mut import.name, format!("_{index}"));
        glue = glue.replace(&format!("{long}:"), &format!("{}:", import.name));
    }
    fs::write(folder.join("covey.js"), glue)?;
    fs::write(folder.join("covey.d.ts"), output.ts().unwrap_or_default())?;
    Ok(output.wasm_mut().emit_wasm())
}

/// Validates the module, and drops its names and what nothing uses.
fn prune(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut config = ModuleConfig::new();
    let mut module =
        config.generate_name_section(false).generate_producers_section(false).parse(bytes)?;
    walrus::passes::gc::run(&mut module);
    Ok(module.emit_wasm())
}
