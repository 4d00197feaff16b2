//! The rules on a task's `[data]` that hold whatever its model is.

use std::collections::HashSet;

use super::TaskError;
use super::error::{require, validate_names};
use crate::data::{DELIMITERS, Data, Fill, Filler, Input, Label};

const MAX_SCHEMA: usize = 256;

pub(super) fn validate_data(data: &Data) -> Result<(), TaskError> {
    let only = data.only_input();
    require(
        data.inputs.is_empty() || only == Input::default(),
        "data.inputs",
        "is given, so `features`, `scale` and `offset` go under each [data.inputs.NAME]",
    )?;
    validate_input("data", &only)?;
    for (name, input) in &data.inputs {
        validate_input(&format!("data.inputs.{name}"), input)?;
    }
    let labels = data.label.as_ref().map(Label::as_slice);
    validate_names("data.label", labels)?;
    validate_names("data.classes", data.classes.as_deref())?;
    for (column, words) in &data.categories {
        validate_names(&format!("data.categories.{column}"), Some(words))?;
    }

    let fills: Vec<&String> = match &data.fill {
        Some(Fill::Each(fills)) => {
            for (column, filler) in fills {
                if let Filler::Number(number) = filler {
                    validate_numbers(&format!("data.fill.{column}"), &[*number])?;
                }
            }
            fills.keys().collect()
        }
        Some(Fill::All(number)) => validate_numbers("data.fill", &[*number]).map(|()| vec![])?,
        None => Vec::new(),
    };
    // A misspelt column would leave its setting without effect.
    let inputs = data.inputs.values().chain([&only]);
    let features: HashSet<_> = inputs.flat_map(|input| &input.features).flatten().collect();
    for (table, columns) in [("categories", data.categories.keys().collect()), ("fill", fills)] {
        for column in columns {
            let key = format!("data.{table}.{column}");
            require(features.contains(column), &key, "is not among the `features`")?;
        }
    }

    require(
        data.delimiter.is_none_or(|mark| DELIMITERS.contains(&mark)),
        "data.delimiter",
        format!("must be one of {DELIMITERS:?}"),
    )?;
    require(
        matches!(data.decimal, None | Some('.' | ',')),
        "data.decimal",
        r#"must be "." or ",""#,
    )?;
    let schema = data.schema.as_deref().unwrap_or_default();
    require(
        schema.len() <= MAX_SCHEMA,
        "data.schema",
        format!("must be at most {MAX_SCHEMA} bytes"),
    )
}

fn validate_input(table: &str, input: &Input) -> Result<(), TaskError> {
    validate_names(&format!("{table}.features"), input.features.as_deref())?;
    validate_numbers(&format!("{table}.scale"), input.scale.as_slice())?;
    validate_numbers(&format!("{table}.offset"), input.offset.as_slice())
}

fn validate_numbers(key: &str, numbers: &[f64]) -> Result<(), TaskError> {
    let usable = !numbers.is_empty() && numbers.iter().all(|&x| (x as f32).is_finite());
    require(usable, key, "must hold finite numbers")
}
