//! Reads the records that `js/examples.ts` feeds into a report of statistics.

use covey_client::Error;
use covey_client::platform::js::field;
use covey_shared::statistics::{BadValue, Encoder, StatisticsQuery, Value};
use js_sys::{Array, Function, JSON, JsString};
use wasm_bindgen::prelude::*;

use super::convert::call;
use super::examples::Pace;

const MOST_QUOTED: u32 = 60;
const ROWS_AT_ONCE: u32 = 256;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = String)]
    fn to_text(value: &JsValue) -> JsString;
    #[wasm_bindgen(js_name = Number)]
    fn to_number(value: &JsValue) -> f64;
}

#[derive(Clone)]
struct Cell(JsValue);

impl Value for Cell {
    fn is_blank(&self) -> bool {
        self.0.as_f64().map_or_else(|| self.0.is_undefined() || self.0 == "", f64::is_nan)
    }

    fn elements(&self) -> Option<Vec<Self>> {
        Some(self.0.dyn_ref::<Array>()?.iter().map(Self).collect())
    }

    fn number(&self) -> Result<f64, String> {
        // `Number` would take "0x10" and " ", and an array of one.
        let is_odd = self.0.dyn_ref::<JsString>().map_or(self.0.is_object(), |text| {
            text.trim().length() == 0 || self.text().bytes().any(|c| b"boxBOX".contains(&c))
        });
        let number = if is_odd { f64::NAN } else { to_number(&self.0) };
        if number.is_nan() { Err("is not a number".into()) } else { Ok(number) }
    }

    fn is_text(&self) -> bool {
        !self.0.is_object()
    }

    fn text(&self) -> String {
        to_text(&self.0).into()
    }

    fn spell(number: f64) -> String {
        Self(number.into()).text()
    }
}

pub async fn add(feed: &Function, mut encoder: Encoder) -> Result<Encoder, Error> {
    // The heading says only that rows follow.
    call(feed).await?;
    let table = call(feed).await?;
    let [names, rows] = ["names", "rows"].map(|name| field(&table, name).unchecked_into::<Array>());
    Encoder::check_count(rows.length() as usize)?;
    let mut pace = Pace::new();
    for index in 0..encoder.query().measures.len() {
        let StatisticsQuery { measures, keys, .. } = encoder.query();
        // A row has nothing at -1.
        let find = |name: &String| names.index_of(&name.into(), 0) as u32;
        let (by, own) =
            (measures[index].by.map(|by| find(&keys[by].0)), find(&measures[index].column));
        for at in 0..rows.length() {
            let row: Array = rows.get(at).unchecked_into();
            let key = Cell(by.map_or(JsValue::UNDEFINED, |by| row.get(by)));
            encoder.add(index, &key, &Cell(row.get(own))).map_err(|bad| explain(at, bad))?;
            if at % ROWS_AT_ONCE == 0 {
                pace.breathe().await;
            }
        }
    }
    Ok(encoder)
}

fn explain(record: u32, BadValue { value, column, problem }: BadValue<Cell>) -> Error {
    let quoted = JSON::stringify(&to_text(&value.0).slice(0, MOST_QUOTED)).map(String::from);
    Error::Data(match problem {
        Some(problem) => {
            format!("records[{record}].{column}: {} {problem}", quoted.unwrap_or_default())
        }
        None => format!("records[{record}].{column} is missing"),
    })
}
