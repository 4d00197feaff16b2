//! Keeps a prediction that is not a number, or not the right integer, from reaching the app.

use covey_engine::{Element, Graph};

use crate::error::Error;

/// From here on, a float may be a rounded integer.
const WHOLE: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

/// Minus infinity passes, since that is how a model masks a class.
pub(crate) fn check_prediction(
    graph: &Graph,
    output: Option<&str>,
    values: Vec<f32>,
) -> Result<Vec<f32>, Error> {
    let port = &graph.outputs()[graph.output(output)?];
    let is_whole = port.element != Element::F32;
    let is_sound =
        |value: &f32| if is_whole { value.abs() < WHOLE } else { *value < f32::INFINITY };
    let Some(at) = values.iter().position(|value| !is_sound(value)) else { return Ok(values) };
    let place = format!("row {} of output \"{}\"", at / port.row_len(), port.name);
    Err(match values[at].is_finite() {
        true => {
            Error::Data(format!("{place} has an integer of 2^24 or more, which a float may round"))
        }
        false => Error::NotFinite(place),
    })
}
