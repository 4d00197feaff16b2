//! Fits decoded images to the model's input: its size, its channels and their order.

use covey_engine::Element;

use super::cell::{Cell, quote};
use super::field::{Field, Scaling};
use super::layout::Layout;
use super::number::Decimal;
use super::table::Fault;
use super::tensors::Tensors;

/// ITU-R BT.601, which Pillow and torchvision use for grey.
const LUMA: [f64; 3] = [0.299, 0.587, 0.114];

/// Ink is dark if each channel is below this. An RGB model can tell a dark colour from black.
const DARK_IN_GREY: u8 = 128;
const DARK_IN_RGB: u8 = 64;

/// Rows of pixels from the top, with a byte for each channel.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    pub width: usize,
    pub height: usize,
    /// 1 for grey, 3 for RGB, or 4 for RGBA that is not premultiplied.
    pub channels: usize,
    pub pixels: &'a [u8],
}

/// The picture that the model takes.
#[derive(Clone, Copy)]
struct Shape {
    channels: usize,
    height: usize,
    width: usize,
    channels_last: bool,
}

impl Shape {
    fn of(shape: &[usize]) -> Option<Self> {
        let (channels, height, width, channels_last) = match *shape {
            [len] => {
                // No length is both a square and three times a square.
                let is_square =
                    |channels: &usize| (len / channels).isqrt().pow(2) * channels == len;
                let channels = [1, 3].into_iter().find(is_square)?;
                (channels, (len / channels).isqrt(), (len / channels).isqrt(), false)
            }
            [height, width] => (1, height, width, false),
            [channels @ (1 | 3), height, width] => (channels, height, width, false),
            [height, width, channels @ (1 | 3)] => (channels, height, width, true),
            _ => return None,
        };
        Some(Self { channels, height, width, channels_last })
    }
}

pub(super) struct Frame {
    shape: Shape,
    /// For each value, in the model's order.
    scalings: Vec<Scaling>,
    rounds: bool,
    label: Option<Field>,
}

impl Frame {
    pub fn new(layout: &Layout) -> Result<Self, String> {
        if layout.weight().is_some() {
            return Err("the task has a `weight` column, which images lack".into());
        }
        Ok(Self { label: layout.labels(vec![String::new()])?.pop(), ..Self::input(layout)? })
    }

    /// The frame without its label.
    pub fn input(layout: &Layout) -> Result<Self, String> {
        if layout.graph.inputs().len() != 1 {
            return Err("images need a model with one input".into());
        }
        let feed = layout.feeds()?.remove(0);
        let (name, len) = (quote(&feed.port.name), feed.port.row_len());
        let stated = layout.data.image_shape.as_ref();
        let axes = stated.map_or_else(
            || feed.port.row_shape.clone(),
            |axes| axes.iter().map(|&axis| axis as usize).collect(),
        );
        let has_len = axes.iter().fold(1usize, |all, &axis| all.saturating_mul(axis)) == len;
        let shape = Shape::of(&axes).filter(|_| has_len).ok_or_else(|| {
            format!(
                "{axes:?} is not the shape of a grey or RGB image with the {len} values of input \
                 {name}; set `data.image_shape` to [channels, height, width]"
            )
        })?;

        let Shape { channels, height, width, channels_last } = shape;
        let mut scalings = feed.scalings(&[], &[channels, height, width])?;
        let counts = [&feed.keys.scale, &feed.keys.offset].map(|key| key.as_slice().len());
        if channels_last {
            // A list by channel was spread with the channels first. One by value is in order.
            let from =
                |count, at: usize| if count == len { at } else { at % channels * height * width };
            let scaling = |at| Scaling {
                scale: scalings[from(counts[0], at)].scale,
                offset: scalings[from(counts[1], at)].offset,
            };
            scalings = (0..len).map(scaling).collect();
        }
        Ok(Self { shape, scalings, rounds: feed.port.element != Element::F32, label: None })
    }

    pub fn read(&self, image: Image, label: &Cell, tensors: &mut Tensors) -> Result<(), Fault> {
        let Image { width, height, channels, pixels } = image;
        let len = width.saturating_mul(height).saturating_mul(channels);
        if len == 0 || len != pixels.len() || ![1, 3, 4].contains(&channels) {
            let bytes = pixels.len();
            return Err(format!(
                "{bytes} bytes are not {width} by {height} grey, RGB or RGBA pixels"
            )
            .into());
        }
        tensors.begin()?;
        if let Some(field) = &self.label
            && let Err(flaw) =
                field.read(label, Decimal::Stated('.'), &mut tensors.values[field.tensor])
        {
            let cause = || match label {
                Cell::Missing => "it has no label".into(),
                _ => format!("the label {}", field.explain(label, &flaw)),
            };
            return Ok(tensors.skip(&flaw, cause)?);
        }
        let values = resize(image, self.shape).into_iter().zip(&self.scalings);
        tensors.values[0].extend(values.map(|(raw, scaling)| {
            let value = scaling.apply(raw.into()) as f32;
            if self.rounds { value.round() } else { value }
        }));
        tensors.kept += 1;
        Ok(())
    }
}

/// Stretches the image to the shape. Each value is the mean over the area that its pixel covers.
fn resize(image: Image, shape: Shape) -> Vec<f32> {
    let Shape { channels, height, width, channels_last } = shape;
    if (image.width, image.height, image.channels, channels) == (width, height, 1, 1) {
        return image.pixels.iter().map(|&grey| grey.into()).collect();
    }
    let is_ink = is_dark_drawing(image, if channels == 1 { DARK_IN_GREY } else { DARK_IN_RGB });
    let columns: Vec<Vec<_>> =
        (0..width).map(|x| covered(x, width, image.width).collect()).collect();
    let mut values = vec![0.0; channels * height * width];
    for y in 0..height {
        for (x, covered_columns) in columns.iter().enumerate() {
            // The page's module is built for size, which would not unroll a loop over channels.
            let (mut red, mut green, mut blue) = (0.0, 0.0, 0.0);
            for (row, row_share) in covered(y, height, image.height) {
                for &(column, column_share) in covered_columns {
                    let at = (row * image.width + column) * image.channels;
                    let [r, g, b] = colour(&image.pixels[at..][..image.channels], is_ink);
                    let share = row_share * column_share;
                    red += f64::from(r) * share;
                    green += f64::from(g) * share;
                    blue += f64::from(b) * share;
                }
            }
            let mut mean = [red, green, blue];
            if channels == 1 {
                mean[0] = mean.iter().zip(LUMA).map(|(value, share)| value * share).sum();
            }
            for (channel, &value) in mean[..channels].iter().enumerate() {
                let pixel = y * width + x;
                let at = match channels_last {
                    true => pixel * channels + channel,
                    false => channel * height * width + pixel,
                };
                values[at] = value as f32;
            }
        }
    }
    values
}

/// Of `from` pixels, those that pixel `at` of `to` covers, each with its share of the mean.
fn covered(at: usize, to: usize, from: usize) -> impl Iterator<Item = (usize, f64)> {
    // In units of which an old pixel has `to` and a new one `from`, every edge is a whole number.
    let (to, from) = (to as u64, from as u64);
    let (start, end) = (at as u64 * from, (at as u64 + 1) * from);
    (start / to..end.div_ceil(to)).map(move |pixel| {
        let overlap = end.min((pixel + 1) * to) - start.max(pixel * to);
        (pixel as usize, overlap as f64 / from as f64)
    })
}

/// Over a black background.
fn colour(pixel: &[u8], is_ink: bool) -> [f32; 3] {
    let fade = |value: u8, alpha: u8| f32::from(value) * f32::from(alpha) / 255.0;
    match *pixel {
        [_, _, _, alpha] if is_ink => [alpha.into(); 3],
        [r, g, b] | [r, g, b, u8::MAX] => [r.into(), g.into(), b.into()],
        [r, g, b, alpha] => [fade(r, alpha), fade(g, alpha), fade(b, alpha)],
        _ => [pixel[0].into(); 3],
    }
}

/// A canvas starts transparent and draws in black, which would leave nothing to see over black.
fn is_dark_drawing(image: Image, dark: u8) -> bool {
    let pixels = || image.pixels.as_chunks::<4>().0.iter();
    // The colour of a nearly transparent pixel is mostly rounding error.
    let is_dark = |&[r, g, b, alpha]: &[u8; 4]| alpha < 16 || r.max(g).max(b) < dark;
    image.channels == 4 && pixels().any(|pixel| pixel[3] == 0) && pixels().all(is_dark)
}
