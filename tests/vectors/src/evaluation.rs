//! An evaluation's binding, dedup tag and tally.

use covey_shared::evaluation::{DedupTag, Scoring, Tally};
use covey_shared::training::{Loss, Training};
use serde_json::Value;

use crate::{assert_lanes, bytes, count, digest, list, model, parse, real, text};

fn training(fields: &Value) -> Training {
    let (name, is_in_graph) = (text(&fields["loss"]).into(), fields["loss_in_graph"] == true);
    Training {
        loss: if is_in_graph { Loss::Output { output: name } } else { Loss::Named(name) },
        output: fields["output"].as_str().map(String::from),
        ignore_label: fields["ignore_label"].as_i64().unwrap() as i32,
        ..Training::default()
    }
}

pub fn check_evaluations() {
    for case in parse(include_str!("../data/evaluations.json")) {
        let (task, model) = (text(&case["task"]), model(&case));
        let scoring = Scoring::new(count(&case["classes"]), count(&case["bins"])).unwrap();
        let binding = scoring.binding(task, &model, &training(&case["training"]));
        assert_eq!(binding, digest(&case["subject"]), "{}", case["name"]);
        let dedup_tag = DedupTag::new(&bytes(&case["secret"]), task, model.version);
        assert_eq!(dedup_tag.digest, digest(&case["mark"]), "{}", case["name"]);

        let mut tally = Tally::new(scoring, count(&case["rows"]) as usize);
        for label in list(&case["labels"]) {
            let weight = real(&label["weight"]);
            tally.add(weight, real(&label["loss"]));
            if let Some(class) = label["label"].as_u64() {
                let logits = Vec::from_iter(list(&label["logits"]).iter().map(real));
                tally.classify(weight, class as usize, &logits);
            }
        }
        assert_lanes(&tally.finish().unwrap(), &case);
    }
}
