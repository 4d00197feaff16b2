//! Masks, encoded updates and weight blobs.

use covey_shared::encoding::{Capacity, Contribution, Encoding, Sketch, Sparse, allowance};
use covey_shared::privacy::{Mechanism, Noise};
use covey_shared::secagg::Mask;
use covey_shared::training::Training;
use covey_shared::vector::{Segment, Sign, Width};
use covey_shared::{Digest, ModelInfo};
use serde_json::Value;

use crate::script::rounding_up;
use crate::{WEIGHTS, array, assert_lanes, bytes, count, digest, floats, model, parse, real, text};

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

pub(crate) fn encoding(fields: &Value) -> Encoding {
    let sketch = fields["sketch"].as_object().map(|sketch| Sketch {
        seed: array(&sketch["seed"]),
        kept: count(&sketch["kept"]),
        statistics: count(&sketch["statistics"]),
    });
    let (bits, range) = (count(&fields["bits"]) as u8, real(&fields["range"]));
    let mut encoding = Encoding::new(bits, range, count(&fields["length"]), sketch).unwrap();
    if let Some(noise) = fields.get("noise") {
        let is_central = noise["central"] == true;
        let noise = Noise {
            mechanism: if is_central { Mechanism::Central } else { Mechanism::Distributed },
            steps: real(&noise["steps"]),
            variance: real(&noise["variance"]),
            votes: noise["votes"] == true,
        };
        encoding = encoding.with_noise(noise).unwrap();
    }
    if let Some(sparse) = fields.get("sparse") {
        let [dims, keys] =
            ["dims", "keys"].map(|name| std::array::from_fn(|i| count(&sparse[name][i])));
        let capacity = Capacity { clients: count(&sparse["clients"]), dims, keys };
        encoding = encoding.with_tables(Sparse { seed: array(&sparse["seed"]), capacity }).unwrap();
    }
    if let Some(bounds) = fields.get("bounds") {
        let bounds = ["trained", "statistics"].map(|part| real(&bounds[part]));
        encoding = encoding.with_bounds(bounds).unwrap();
    }
    if fields["diverged"] == true {
        encoding = encoding.counting_diverged().unwrap();
    }
    encoding
}

pub(crate) fn contribution(case: &Value) -> Contribution {
    let [start, end] = [0, 1].map(|i| count(&case["statistics"][i]) as usize);
    let contribution = Contribution::new(
        floats(&case["update"]),
        count(&case["examples"]).into(),
        case["max_weight"].as_u64().map(|cap| cap as u32),
        Some(float(&case["loss"])),
        Some(float(&case["accuracy"])),
    );
    contribution.unwrap().with_statistics(Vec::from_iter(Some(start..end)))
}

pub(crate) fn assert_binding(case: &Value) {
    let (encoding, model) = (encoding(&case["encoding"]), model(case));
    let binding =
        encoding.binding(text(&case["task"]), model.version, model.graph, model.content());
    assert_eq!(binding, digest(&case["subject"]), "{}", case["name"]);
}

/// Holds the contribution, in the vector's encoding, to the vector's lanes.
pub(crate) fn assert_encodes(contribution: &Contribution, case: &Value) {
    let encoding = encoding(&case["encoding"]);
    assert!(encoding.suits(contribution), "{}", case["name"]);
    assert_lanes(&encoding.encode(contribution, count(&case["clients"]), &mut rounding_up()), case);
}

pub fn check_updates() {
    for case in parse(include_str!("../data/updates.json")) {
        assert_encodes(&contribution(&case), &case);
    }
    for case in parse(include_str!("../data/bounded.json")) {
        let (optimizer, momentum) = ("momentum".into(), real(&case["momentum"]));
        let training = Training { optimizer, momentum, ..Training::default() };
        let allowance = allowance(&training, count(&case["taken"]).into());
        assert_binding(&case);
        assert_encodes(&contribution(&case).with_allowance(allowance), &case);
    }
}

pub fn check_weights() {
    for case in parse(WEIGHTS) {
        let (blob, quantized) = (bytes(&case["blob"]), case["quantized"] == true);
        let name = Digest::of(&blob);
        let model = ModelInfo {
            version: 0,
            graph: name,
            weights: name,
            data: name,
            quantized,
            tables: None,
        };
        // A corrupt blob gives no weights.
        let weights: Vec<f32> =
            case["weights"].as_array().into_iter().flatten().map(float).collect();
        assert_eq!(model.read_weights(&blob), weights, "{}", case["name"]);
    }
}
