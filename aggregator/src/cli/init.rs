//! `covey init`: writes a starter whose templates are in `aggregator/starter`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::output::Output;

const SAMPLE_ROWS: usize = 300;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write to. It is made if need be, and nothing in it is overwritten
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
}

macro_rules! template {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../../starter/", $name)).as_slice())
    };
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let sample = sample();
    let files = [
        template!("task.toml"),
        template!("export.py"),
        template!("model.onnx"),
        template!("README.md"),
        template!("page/index.html"),
        template!("page/main.js"),
        ("page/sample.csv", sample.as_bytes()),
    ];
    let files = files.map(|(name, bytes)| (args.folder.join(name), bytes));
    let names = files.each_ref().map(|(path, _)| path.display().to_string());
    if let Some(at) = files.iter().position(|(path, _)| path.symlink_metadata().is_ok()) {
        bail!("{} exists, so nothing was written; name a new folder: covey init DIR", names[at]);
    }
    let page = args.folder.join("page");
    std::fs::create_dir_all(&page).with_context(|| format!("cannot make {}", page.display()))?;
    for ((path, bytes), name) in files.iter().zip(&names) {
        let written = File::create_new(path).and_then(|mut file| file.write_all(bytes));
        written.with_context(|| format!("cannot write {name}"))?;
    }
    output.print(&serde_json::json!({ "files": names }), || {
        format!(
            "Wrote\n  {}\n\nIts README.md has the commands that run the page. To see it learn now, in that folder:\n  \
             covey simulate task.toml --data page/sample.csv --clients 10",
            names.join("\n  ")
        )
    })
}

/// Made-up plants, whose leaves and soil mostly tell them apart.
fn sample() -> String {
    let mut rng = StdRng::seed_from_u64(0);
    let plants = [("fern", 8.0, 2.5, 0.8), ("ivy", 6.0, 4.5, 0.5), ("moss", 3.0, 2.0, 0.2)];
    let rows = plants.iter().cycle().take(SAMPLE_ROWS).map(|&(plant, length, width, on_clay)| {
        let length = length + rng.random_range(-2.5..2.5);
        let width = width + rng.random_range(-1.3..1.3);
        let soil = if rng.random_bool(on_clay) { "clay" } else { "sand" };
        format!("{length:.1},{width:.1},{soil},{plant}\n")
    });
    ["length,width,soil,plant\n".to_string()].into_iter().chain(rows).collect()
}
