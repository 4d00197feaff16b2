//! Masks, encoded updates and weight blobs.

use covey_shared::Digest;
use covey_shared::encoding::{Contribution, Encoding, Sketch};
use covey_shared::secagg::Mask;
use covey_shared::vector::{Segment, Sign, Width};
use covey_shared::wire::ModelInfo;
use serde_json::Value;

use crate::{Script, WEIGHTS, array, bytes, count, integers, list, parse};

fn float(value: &Value) -> f32 {
    value.as_f64().unwrap() as f32
}

pub fn check_masks() {
    for case in parse(include_str!("../data/masks.json")) {
        let sign = if case["sign"] == 1 { Sign::Plus } else { Sign::Minus };
        let mut lanes = bytes(&case["before"]);
        Mask { key: array(&case["key"]).into(), sign }.apply(&mut Segment {
            offset: count(&case["offset"]) as usize,
            width: Width::from_bits(count(&case["bits"]) as u8).unwrap(),
            bytes: &mut lanes,
        });
        assert_eq!(lanes, bytes(&case["after"]), "{case}");
    }
}

fn encoding(fields: &Value) -> Encoding {
    let sketch = fields["sketch"].as_object().map(|sketch| Sketch {
        seed: array(&sketch["seed"]),
        kept: count(&sketch["kept"]),
        statistics: count(&sketch["statistics"]),
    });
    let (bits, range) = (count(&fields["bits"]) as u8, fields["range"].as_f64().unwrap());
    Encoding::new(bits, range, count(&fields["length"]), sketch).unwrap()
}

pub fn check_updates() {
    for case in parse(include_str!("../data/updates.json")) {
        let [start, end] = [0, 1].map(|i| count(&case["statistics"][i]) as usize);
        let contribution = Contribution::new(
            list(&case["update"]).iter().map(float).collect(),
            count(&case["examples"]).into(),
            case["max_weight"].as_u64().map(|cap| cap as u32),
            float(&case["loss"]),
            float(&case["accuracy"]),
        );
        let contribution = contribution.unwrap().with_statistics(Vec::from_iter(Some(start..end)));
        // A draw of zero rounds up.
        let rng = &mut Script(std::iter::repeat(0));
        let input = encoding(&case["encoding"]).encode(&contribution, count(&case["clients"]), rng);
        assert_eq!(Vec::from_iter(input.values()), integers(&case["values"]), "{}", case["name"]);
        assert_eq!(Vec::from_iter(input.totals()), integers(&case["totals"]), "{}", case["name"]);
    }
}

pub fn check_weights() {
    for case in parse(WEIGHTS) {
        let (blob, quantized) = (bytes(&case["blob"]), case["quantized"] == true);
        let name = Digest::of(&blob);
        let model = ModelInfo { version: 0, graph: name, weights: name, data: name, quantized };
        // A corrupt blob gives no weights.
        let weights: Vec<f32> =
            case["weights"].as_array().into_iter().flatten().map(float).collect();
        assert_eq!(model.read_weights(&blob), weights, "{}", case["name"]);
    }
}
