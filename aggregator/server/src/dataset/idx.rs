//! Reads a folder of IDX files, gzipped or not, as MNIST and Fashion-MNIST are published.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

const MAX_BYTES: u64 = 4 << 30;
/// Two zero bytes, then the code for unsigned bytes. The number of dimensions follows.
const MAGIC: [u8; 3] = [0, 0, 8];
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

pub struct Examples {
    /// With the channels last.
    pub pixels: Vec<u8>,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub labels: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Set {
    Training,
    Test,
}

impl Set {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Training => &["train"],
            Self::Test => &["t10k", "test"],
        }
    }
}

/// An array's shape and values.
type Array = (Vec<usize>, Vec<u8>);

pub fn read_set(folder: &Path, set: Set) -> Result<Examples> {
    let [images, labels] = find_set(folder, set)?.map(|path| {
        let read = || parse(unpacked(&path, File::open(&path)?));
        read().with_context(|| path.display().to_string())
    });
    examples(images?, labels?, set)
}

/// The files of the images and of the labels.
pub(crate) fn find_set(folder: &Path, set: Set) -> Result<[PathBuf; 2]> {
    let entries = std::fs::read_dir(folder).with_context(|| folder.display().to_string())?;
    let mut files: Vec<PathBuf> = entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.retain(|path| path.is_file());
    files.sort();
    Ok([find(&files, set.names(), "images")?.into(), find(&files, set.names(), "labels")?.into()])
}

pub fn examples(
    (shape, mut pixels): Array,
    (labelled, labels): Array,
    set: Set,
) -> Result<Examples> {
    let (rows, set) = (shape[0], set.names()[0]);
    ensure!(
        rows == labelled[0] && rows == labels.len(),
        "the {set} set has {rows} images and {} labels",
        labels.len()
    );
    let (height, width, channels) = match shape[1..] {
        [len] if len.isqrt().pow(2) == len => (len.isqrt(), len.isqrt(), 1),
        [len] => (1, len, 1),
        [height, width] => (height, width, 1),
        [channels @ (1 | 3), height, width] => {
            let plane = height * width;
            for image in pixels.chunks_mut(channels * plane) {
                let planes = image.to_vec();
                for (at, value) in image.iter_mut().enumerate() {
                    *value = planes[at % channels * plane + at / channels];
                }
            }
            (height, width, channels)
        }
        [height, width, channels @ (1 | 3)] => (height, width, channels),
        _ => bail!("the {set} set has the shape {shape:?}, which is not of grey or RGB images"),
    };
    Ok(Examples { pixels, height, width, channels, labels })
}

/// Mirrors spell the names in several ways, and a file often lies beside its own `.gz`.
fn find<'a>(files: &'a [PathBuf], sets: &[&str], kind: &str) -> Result<&'a Path> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let fits = |name: &str| {
        !name.starts_with('.')
            && name.contains(kind)
            && name.contains("idx")
            && sets.iter().any(|set| name.contains(set))
    };
    let mut found = files.iter().filter(|path| fits(&name(path)));
    let first = found.next().with_context(|| {
        format!("the folder has no file named like {}-{kind}-idx-ubyte", sets[0])
    })?;
    let stem = |path: &Path| name(path).trim_end_matches(".gz").replace('.', "-");
    if let Some(other) = found.find(|other| stem(other) != stem(first)) {
        bail!(
            "the folder has both {} and {}; keep one data set in a folder",
            name(first),
            name(other)
        );
    }
    Ok(first)
}

/// A file is gzipped if its name says so.
pub(crate) fn unpacked<'a>(name: &Path, file: impl Read + 'a) -> Box<dyn Read + 'a> {
    let gzipped = name.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz"));
    if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) }
}

/// The shape, which has at least one axis, and all the values.
pub fn parse(mut reader: impl Read) -> Result<Array> {
    let mut word = || -> Result<[u8; 4]> {
        let mut word = [0; 4];
        reader.read_exact(&mut word).context("cannot read its header")?;
        Ok(word)
    };
    let [magic @ .., rank] = word()?;
    ensure!(!magic.starts_with(GZIP_MAGIC), "it is gzipped; unpack it, or end its name with .gz");
    ensure!(magic == MAGIC && rank > 0, "it is not an IDX file of unsigned bytes");
    let shape: Vec<u64> =
        (0..rank).map(|_| Ok(u32::from_be_bytes(word()?).into())).collect::<Result<_>>()?;
    let size = shape.iter().fold(1u64, |size, &dimension| size.saturating_mul(dimension));
    ensure!(
        (1..=MAX_BYTES).contains(&size),
        "its shape {shape:?} is empty, or over the limit of 4 GiB"
    );

    let mut values = Vec::new();
    reader.take(size + 1).read_to_end(&mut values)?;
    ensure!(values.len() as u64 == size, "its length does not match its shape {shape:?}");
    Ok((shape.iter().map(|&axis| axis as usize).collect(), values))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gzipped_file_that_has_lost_its_ending_is_refused_as_such() {
        let error = super::parse(&b"\x1f\x8b\x08\0"[..]).unwrap_err();
        assert!(error.to_string().contains("end its name with .gz"), "{error}");
    }
}
