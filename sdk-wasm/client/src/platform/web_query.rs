//! Reads a query of statistics with JavaScript's JSON parser, so that the module need not carry one.

use covey_shared::statistics::{EncoderError, Kind, Measure, Part, StatisticsQuery, Term};
use js_sys::{Array, JSON};
use wasm_bindgen::prelude::*;

use super::js::field;

pub(crate) fn read_query(json: &str) -> Result<StatisticsQuery, EncoderError> {
    JSON::parse(json).ok().as_ref().and_then(query).ok_or_else(EncoderError::later_release)
}

fn query(value: &JsValue) -> Option<StatisticsQuery> {
    let flag = |name| field(value, name).as_bool();
    let keys = |pair: &JsValue| {
        Some((field(pair, "0").as_string()?, list(field(pair, "1"), JsValue::as_string)?))
    };
    Some(StatisticsQuery {
        noised: flag("noised")?,
        clamp: flag("clamp")?,
        skip_missing: flag("skip_missing")?,
        skip_unlisted: flag("skip_unlisted")?,
        keys: list(field(value, "keys"), keys)?,
        measures: list(field(value, "measures"), measure)?,
    })
}

fn measure(value: &JsValue) -> Option<Measure> {
    let number = |name| field(value, name).as_f64();
    let end = |at| field(&field(value, "range"), at).as_f64();
    let kinds = [("float", Kind::Float), ("integer", Kind::Integer), ("string", Kind::String)];
    Some(Measure {
        column: field(value, "column").as_string()?,
        kind: kinds.iter().find(|(name, _)| field(value, "kind") == *name)?.1,
        length: number("length").map(|length| length as u32),
        by: number("by").map(|by| by as usize),
        range: end("0").zip(end("1")).map(Into::into),
        origin: number("origin")?,
        step: number("step")?,
        log_origin: number("log_origin")?,
        bin_width: number("bin_width")?,
        frequent: field(value, "frequent").as_bool()?,
        parts: list(field(value, "parts"), part)?,
        groups: 0,
    })
}

fn part(value: &JsValue) -> Option<Part> {
    let term = match &*field(value, "term").as_string()? {
        "count" => Term::Count,
        "sum" => Term::Sum,
        "squares" => Term::Squares,
        "logarithm" => Term::Logarithm,
        "negative" => Term::Negative,
        "zero" => Term::Zero,
        "bins" => Term::Bins,
        _ => return None,
    };
    let (totals, scale) = (field(value, "totals").as_f64()?, field(value, "scale").as_f64()?);
    Some(Part { term, totals: totals as usize, wide: field(value, "wide").as_bool()?, scale })
}

fn list<T>(value: JsValue, read: fn(&JsValue) -> Option<T>) -> Option<Vec<T>> {
    value.dyn_ref::<Array>()?.iter().map(|item| read(&item)).collect()
}
