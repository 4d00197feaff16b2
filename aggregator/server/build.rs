//! Takes plotly.js, which draws the dashboard's charts, out of its makers' crate and compresses it.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    // The crate gives it only as one of several script elements.
    let elements = plotly::Plot::offline_js_sources();
    let mut scripts = elements.split("</script>").filter_map(|element| element.split_once('>'));
    let (_, script) = scripts
        .find(|(_, script)| script.contains("* plotly.js v"))
        .ok_or("the plotly crate has no plotly.js")?;
    let file = File::create(Path::new(&std::env::var("OUT_DIR")?).join("plotly.js.gz"))?;
    let mut packed = GzEncoder::new(file, Compression::default());
    packed.write_all(script.as_bytes())?;
    packed.finish()?;
    Ok(())
}
