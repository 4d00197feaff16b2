//! The bodies and seeds of the fuzz targets in `fuzz/`. A body may refuse its input, and panics
//! only if it has found a bug.

mod batches;
mod files;
mod protocol;

use std::path::Path;

pub use batches::{HELPER, OFFER};
pub use files::{CSV, IDX, ONNX, TASK};
pub use protocol::{COHORT, REPLY, REQUEST, WEIGHTS};

pub struct Target {
    name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Writes the seeds to where cargo-fuzz looks for this target's corpus.
    pub fn sow(&self) {
        let corpus =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/corpus").join(self.name);
        std::fs::create_dir_all(&corpus).unwrap();
        for (index, seed) in (self.seeds)().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

/// The files in a folder of the repository whose names pass `wanted`, in order of name.
fn read_files(folder: &str, wanted: impl Fn(&str) -> bool) -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| wanted(&path.file_name().unwrap().to_string_lossy()));
    paths.sort();
    paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const ALL: [Target; 10] =
        [REQUEST, REPLY, COHORT, OFFER, HELPER, WEIGHTS, TASK, CSV, IDX, ONNX];

    #[test]
    fn each_target_accepts_seeds_and_survives_damaged_ones() {
        for Target { name, run, seeds } in ALL {
            let (seeds, rng) = (seeds(), &mut StdRng::seed_from_u64(1));
            assert!(
                seeds.iter().filter(|seed| run(seed)).count() >= 2,
                "{name} accepts too little"
            );
            let damage = |_| {
                let mut input = seeds[rng.random_range(0..seeds.len())].clone();
                for _ in 0..rng.random_range(1..4).min(input.len()) {
                    let place = rng.random_range(0..input.len());
                    input[place] = rng.random();
                }
                input
            };
            let refused = (0..200).map(damage).filter(|input| !run(input)).count();
            assert!(refused > 0, "{name} refuses nothing");
        }
    }
}
