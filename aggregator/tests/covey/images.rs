//! The client's reader, on images. Expected values are plain arithmetic.

use covey_model::Error;
use covey_model::data::{Cell, Image};

use crate::reader::{FLOAT, dense, reader, refused, tensors};

fn image(width: usize, height: usize, pixels: &[u8]) -> Image<'_> {
    Image { width, height, channels: pixels.len() / (width * height), pixels }
}

fn input(shape: &[usize], keys: &str, image: Image) -> Result<Vec<f32>, Error> {
    let mut reader = reader(&dense(FLOAT, shape, 2), keys, false);
    reader.image(image, Cell::Missing)?;
    Ok(tensors(reader.finish()?).0.iter().map(|value| (value * 100.0).round() / 100.0).collect())
}

#[test]
fn a_value_is_the_mean_over_the_area_that_it_covers() {
    let pixels = [0, 30, 90, 60, 90, 150];
    // Each half of a row of three is one pixel and half of the middle one.
    assert_eq!(input(&[1, 2], "", image(3, 2, &pixels)).unwrap(), [40.0, 100.0]);
    assert_eq!(input(&[1, 1, 3], "", image(2, 1, &[10, 20])).unwrap(), [10.0, 15.0, 20.0]);
    assert_eq!(
        input(&[6], "image_shape = [2, 3]\nscale = 0.1\noffset = 1", image(3, 2, &pixels)).unwrap(),
        [1.0, 4.0, 10.0, 7.0, 10.0, 16.0]
    );
    refused(input(&[6], "", image(3, 2, &pixels)), "set `data.image_shape`");
    refused(
        input(&[4], "", Image { width: 9, ..image(3, 2, &pixels) }),
        "images[0]: 6 bytes are not 9 by 2",
    );
}

#[test]
fn channels_come_in_the_models_order_with_their_own_scales() {
    let colours = image(2, 1, &[1, 2, 3, 4, 5, 6]);
    let keys = "scale = [1, 10, 100]";
    assert_eq!(input(&[3, 1, 2], keys, colours).unwrap(), [1.0, 4.0, 20.0, 50.0, 300.0, 600.0]);
    let last = format!("{keys}\nimage_shape = [2, 2, 3]");
    assert_eq!(
        input(&[12], &last, colours).unwrap(),
        [1.0, 20.0, 300.0, 4.0, 50.0, 600.0].repeat(2)
    );
    assert_eq!(input(&[3], "", image(1, 1, &[7])).unwrap(), [7.0; 3]);
    assert_eq!(input(&[1], "", image(1, 1, &[100, 200, 0])).unwrap(), [147.3]);
    assert_eq!(input(&[3], "", image(1, 1, &[100, 200, 0, 51])).unwrap(), [20.0, 40.0, 0.0]);
}

#[test]
fn a_canvas_drawing_is_light_on_dark_whatever_its_ink() {
    let stroke = |at: usize| (140..155).contains(&(at % 280));
    let expected: Vec<f32> = (0..784)
        .map(|at| {
            [(14, 255.0), (15, 127.5)].iter().find(|(x, _)| *x == at % 28).map_or(0.0, |hit| hit.1)
        })
        .collect();
    for (ink, paper) in [([255; 4], [0, 0, 0, 255]), ([255; 4], [0; 4]), ([0, 0, 0, 255], [0; 4])] {
        let pixels: Vec<u8> =
            (0..280 * 280).flat_map(|at| if stroke(at) { ink } else { paper }).collect();
        for shape in [&[784][..], &[1, 28, 28], &[28, 28, 1]] {
            assert_eq!(
                input(shape, "", image(280, 280, &pixels)).unwrap(),
                expected,
                "{ink:?} on {paper:?}"
            );
        }
        let planes = input(&[3, 28, 28], "", image(280, 280, &pixels)).unwrap();
        assert_eq!(planes, expected.repeat(3), "{ink:?} on {paper:?}");
    }
}

#[test]
fn a_dark_colour_stays_itself_for_an_rgb_model() {
    let green = image(2, 1, &[0, 100, 0, 255, 0, 0, 0, 0]);
    assert_eq!(input(&[3, 1, 2], "", green).unwrap(), [0.0, 0.0, 100.0, 0.0, 0.0, 0.0]);
}

#[test]
fn a_label_is_a_word_or_an_index() {
    let labels = |keys, labels: &[Cell]| {
        let mut reader = reader(&dense(FLOAT, &[1], 2), keys, true);
        labels.iter().try_for_each(|label| reader.image(image(1, 1, &[0]), label.clone()))?;
        reader.finish().map(|data| tensors(data).1)
    };
    let (animals, dog) = ("classes = ['cat', 'dog']", Cell::Text("Dog".into()));
    assert_eq!(labels(animals, &[dog.clone(), Cell::Number(0.0)]).unwrap(), [1.0, 0.0]);
    assert_eq!(labels("classes = [1, 2]", &[Cell::Number(1.0)]).unwrap(), [0.0]);
    refused(labels("classes = [1, 2]", &[Cell::Number(0.0)]), "0 is not among");
    refused(
        labels(animals, &[dog.clone(), Cell::Number(2.0)]),
        "images[1]: the label 2 is not among",
    );
    refused(labels(animals, &[Cell::Missing]), "images[0]: it has no label");
    refused(labels("", &[dog]), "lists no `classes`");
}
