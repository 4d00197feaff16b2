//! Cuts the module into its core and the parts that a page fetches when it first needs them.
//!
//! A part is what can be reached only from the functions with `#[wasm_split(NAME)]`, each of which
//! awaits its part before it runs. The library makes a file for every set of parts that share
//! code. Those files are merged here, so that each part is one.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use wasm_split_cli_support::{Options, transform};

use crate::merge::merge;

pub const CORE: &str = "covey";
/// Each part, with all the others that a page needs in order to use it, the nearest first.
const PARTS: [(&str, &[&str]); 10] = [
    ("session", &[]),
    ("cohort", &["session"]),
    ("noise", &["session"]),
    ("batch", &["session"]),
    ("download", &[]),
    ("rounds", &["session", "download"]),
    ("model", &["download"]),
    ("training", &["model", "download"]),
    ("onnx", &["model", "download"]),
    ("gpu", &["model", "download"]),
];
/// The script from which the core imports a function that loads each part.
const LOADERS: &str = "./loaders.js";

/// Gives each part's module and the core's by name, and writes the two files that list the parts.
pub fn split(bytes: &[u8], folder: &Path) -> Result<BTreeMap<&'static str, Vec<u8>>> {
    let scratch = tempfile::tempdir()?;
    let (mut options, main) = (Options::new(bytes), scratch.path().join("main.wasm"));
    (options.output_dir, options.main_out_path) = (scratch.path(), &main);
    options.link_name = LOADERS;
    let split = transform(options).map_err(|error| anyhow!("{error:?}"))?;

    let mut groups = BTreeMap::from([(CORE, vec![fs::read(&main)?])]);
    for path in split.split_modules {
        let has_it =
            |files: &[String]| files.iter().any(|file| path.file_stem() == Some(file.as_ref()));
        let users = split.prefetch_map.iter().filter(|(_, files)| has_it(files));
        let loaded = users.map(|(part, _)| loaded_with(part)).collect::<Result<Vec<_>>>()?;
        let is_common = |part: &&str| loaded.iter().all(|parts| parts.contains(part));
        let home = loaded[0].iter().copied().find(is_common);
        groups.entry(home.unwrap_or(CORE)).or_default().push(fs::read(path)?);
    }

    let mut loaders = String::from("import { loader } from \"../parts.js\";\n");
    let mut list = Vec::new();
    for (part, _) in PARTS {
        let mut files = loaded_with(part)?;
        files.retain(|file| groups.contains_key(file));
        writeln!(loaders, "export const __wasm_split_load_{part} = loader({part:?});")?;
        list.push(format!("{part:?}: {files:?}"));
    }
    fs::write(folder.join(LOADERS), loaders)?;
    fs::write(folder.join("parts.json"), format!("{{{}}}", list.join(", ")))?;

    let join = |(name, mut modules): (_, Vec<Vec<u8>>)| {
        // The largest is sure to import the stack pointer, which a few functions may not need.
        modules[usize::from(name == CORE)..].sort_by_key(|module| Reverse(module.len()));
        Ok((name, merge(&modules)?))
    };
    groups.into_iter().map(join).collect()
}

/// The part itself comes first.
fn loaded_with(part: &str) -> Result<Vec<&'static str>> {
    let found = PARTS.iter().find(|(name, _)| *name == part);
    let (name, others) = found.with_context(|| format!("`PARTS` does not list {part:?}"))?;
    Ok([&[*name], *others].concat())
}
