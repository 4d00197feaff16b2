//! The ONNX project's cases for the engine's operators. `onnx_cases.py` makes them from the
//! installed `onnx` package, once for each version of either, and they are kept in `target/`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use prost::Message;

use crate::lower;
use crate::onnx::proto;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/onnx_cases.py");

static PACKED: LazyLock<Result<Vec<u8>, String>> = LazyLock::new(pack);

pub fn cases() -> Vec<proto::Model> {
    let mut rest = &PACKED.as_ref().unwrap_or_else(|cause| panic!("{cause}"))[..];
    let mut cases = Vec::new();
    while let Some((len, after)) = rest.split_first_chunk() {
        let case;
        (case, rest) = after.split_at(u32::from_le_bytes(*len) as usize);
        cases.push(proto::Model::decode(case).unwrap());
    }
    cases.retain(|case| lower::check_operators(&case.graph).is_ok());
    cases
}

/// Those that `tools/python.mjs` installed come first, since their packages are pinned.
fn pythons() -> Vec<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).unwrap_or_default();
    let tools = fs::read_dir(cache.join("covey")).into_iter().flatten().flatten();
    let tools = tools.filter(|tool| tool.file_name().to_string_lossy().starts_with("pytorch-"));
    let mut installed: Vec<_> = tools.map(|tool| tool.path().join("bin/python")).collect();
    installed.sort();
    installed.into_iter().rev().chain(["python", "python3"].map(PathBuf::from)).collect()
}

fn pack() -> Result<Vec<u8>, String> {
    let with_version = |python: PathBuf| {
        let ask = "from importlib.metadata import version; print(version('onnx'))";
        let answer = Command::new(&python).args(["-c", ask]).output().ok()?;
        answer.status.success().then_some((python, answer.stdout))
    };
    let (python, version) = pythons().into_iter().find_map(with_version).ok_or(
        "The operators' tests need a Python with the `onnx` package. Run `node tools/python.mjs`, \
         which installs one, or `pip install onnx`.",
    )?;
    let mut key = DefaultHasher::new();
    (version, fs::read(SCRIPT).unwrap()).hash(&mut key);
    let folder =
        env::current_exe().unwrap().with_file_name(format!("onnx-cases-{:x}", key.finish()));
    let file = folder.join("cases.bin");
    if !file.exists() {
        let ran = Command::new(python).arg(SCRIPT).arg(&folder).output().unwrap();
        if !ran.status.success() {
            return Err(format!("{SCRIPT} failed:\n{}", String::from_utf8_lossy(&ran.stderr)));
        }
    }
    Ok(fs::read(file).unwrap())
}
