//! The totals that a client works out of its records.

use covey_shared::statistics::{Encoder, EncoderError, Strings, Value};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value as Json, json};

#[derive(Clone, Debug)]
struct Cell<'a>(&'a Json);

impl Value for Cell<'_> {
    fn is_blank(&self) -> bool {
        self.0.is_null()
    }

    fn number(&self) -> Result<f64, String> {
        self.0.as_f64().ok_or_else(|| "is not a number".into())
    }

    fn text(&self) -> String {
        self.0.as_str().unwrap_or_default().into()
    }

    fn elements(&self) -> Option<Vec<Self>> {
        Some(self.0.as_array()?.iter().map(Cell).collect())
    }
}

/// From the protocol's Python implementation.
fn vectors() -> Vec<Json> {
    serde_json::from_str(include_str!("../../../tests/vectors/data/reports.json")).unwrap()
}

fn query_of(case: &Json) -> Json {
    serde_json::from_str(case["form"].as_str().unwrap()).unwrap()
}

fn encoder(query: Json, case: &Json) -> Result<Encoder, EncoderError> {
    let count = |name: &str| case[name].as_u64().unwrap() as u32;
    let strings = Strings { capacity: count("max_strings"), bytes: count("max_string_bytes") };
    Encoder::new(serde_json::from_value(query).unwrap(), strings)
}

/// Gives how many values were refused.
fn add(encoder: &mut Encoder, records: &Json) -> usize {
    let mut refused = 0;
    for record in records.as_array().unwrap() {
        for index in 0..encoder.query().measures.len() {
            let (measure, keys) = (&encoder.query().measures[index], &encoder.query().keys);
            let key = Cell(measure.by.map_or(&Json::Null, |by| &record[&keys[by].0]));
            let cell = Cell(&record[&measure.column]);
            refused += usize::from(encoder.add(index, &key, &cell).is_err());
        }
    }
    refused
}

#[test]
fn records_give_the_totals_and_strings_of_the_test_vectors() {
    for case in vectors() {
        let mut encoder = encoder(query_of(&case), &case).unwrap();
        assert_eq!(add(&mut encoder, &case["records"]), 0);
        let answers = encoder.answers().unwrap();
        let numbers: Vec<f64> = serde_json::from_value(case["numbers"].clone()).unwrap();
        assert_eq!(answers.numbers, numbers, "{}", case["name"]);

        let size = 4 + case["max_string_bytes"].as_u64().unwrap() as usize;
        let string = |(key, &count)| json!({ "key": hex::encode(key), "count": count as u64 });
        let strings = Vec::from_iter(answers.keys.chunks(size).zip(&answers.counts).map(string));
        let expected = case["strings"].as_array().unwrap();
        assert_eq!(strings.len(), expected.len());
        for each in expected {
            assert!(strings.contains(&json!({ "key": each["key"], "count": each["count"] })));
        }
    }
}

#[test]
fn no_figure_in_a_query_causes_a_panic_or_totals_of_another_length() {
    let (cases, mut rng) = (vectors(), StdRng::seed_from_u64(1));
    let counts = [0, 1, 2, 99_999, u32::MAX];
    let reals = [0.0, -1.0, 5e-324, 1e308, -1e308];
    let (mut answered, mut refused) = (0, 0);
    for case in cases.iter().cycle().take(600) {
        let mut query = query_of(case);
        let measures = query["measures"].as_array_mut().unwrap();
        let (at, odd) = (rng.random_range(0..measures.len()), rng.random_range(0..5));
        let measure = &mut measures[at];
        match rng.random_range(0..9) {
            key @ 0..2 => measure[["length", "by"][key]] = json!(counts[odd]),
            2 => measure["parts"][0]["totals"] = json!([0, 2, u64::MAX][odd % 3]),
            3 => measure["parts"][0]["scale"] = json!(reals[odd]),
            4 => measure["range"] = json!([reals[odd], reals[(odd + 1) % 5]]),
            key => {
                measure[["origin", "step", "log_origin", "bin_width"][key - 5]] = json!(reals[odd])
            }
        }
        let answers = encoder(query, case).and_then(|mut encoder| {
            add(&mut encoder, &case["records"]);
            Ok((encoder.answers()?.numbers.len(), encoder.query().numbers()))
        });
        assert!(answers.iter().all(|(sent, expected)| sent == expected));
        *if answers.is_ok() { &mut answered } else { &mut refused } += 1;
    }
    assert!(answered > 100 && refused > 20, "{answered} and {refused}");
}
