//! Random masks: which values are dropped together, how often, and that prediction drops none.

use covey_engine::{Backend, Dataset, FitOptions, Graph, Loss, Model, Values};
use pollster::block_on;

use crate::support::{BACKENDS, assert_close, graph, model, read, train};

const KEEP: f32 = 0.75;
const ROWS: usize = 5;
/// A row of `masks.py` has 3 tokens of 4 features.
const VALUES: usize = 12;

/// For a value of the batch, a number that those which are dropped with it have too.
type Group = fn(usize) -> usize;

const BY_ROW: Group = |at| at / VALUES;
const BY_TOKEN: Group = |at| at / 4;
const BY_FEATURE: Group = |at| at / VALUES * 4 + at % 4;
const BY_VALUE: Group = |at| at;

/// `AlphaDropout(0.25)` in PyTorch makes a value of 1 these, dropped and kept.
const ALPHA: [f32; 2] = [-1.143_544_2, 1.248_439_3];
const SCALED: [f32; 2] = [0.0, 1.0 / KEEP];
const PLAIN: [f32; 2] = [0.0, 1.0];

const MASKS: [(&str, Group, [f32; 2]); 15] = [
    ("row", BY_ROW, SCALED),
    ("batch", |_| 0, SCALED),
    ("floor", BY_ROW, SCALED),
    ("token", BY_TOKEN, SCALED),
    ("negated", BY_TOKEN, SCALED),
    ("locked", BY_FEATURE, SCALED),
    ("word", BY_TOKEN, PLAIN),
    ("chosen", BY_VALUE, SCALED),
    ("drop_path", BY_ROW, PLAIN),
    ("bernoulli", BY_FEATURE, SCALED),
    ("channel", BY_TOKEN, SCALED),
    ("volume", BY_TOKEN, SCALED),
    ("in_place", BY_VALUE, SCALED),
    ("alpha", BY_VALUE, ALPHA),
    ("feature_alpha", BY_TOKEN, ALPHA),
];

const FILES: [(&str, usize); 4] =
    [("masks", 15), ("masks_one_row", 15), ("masks_optimized", 14), ("masks_legacy", 10)];

/// As a client gets it.
fn downloaded(name: &str) -> Graph {
    let original = graph(name);
    let bare = Graph::from_bytes(&original.to_bytes()).unwrap();
    assert_eq!(bare.to_bytes(), original.to_bytes());
    Graph::from_onnx(&bare.to_onnx(original.initial_weights()).unwrap()).unwrap()
}

fn zeros() -> Vec<(String, Values)> {
    vec![("x".to_owned(), Values::F32(vec![0.0; ROWS * VALUES]))]
}

/// Which values one step keeps, and its loss. Row r weighs 2ʳ, so that each value of the bias moves
/// by a number whose bits are the rows that kept it.
fn step(model: &mut Model, output: &str, seed: u64) -> (Vec<bool>, f32) {
    let weights = Some((0..ROWS).map(|row| (1 << row) as f32).collect());
    let labels = Some(Values::F32(vec![9.0; ROWS * VALUES]));
    let (_, _, [dropped, kept]) = MASKS.iter().find(|mask| mask.0 == output).unwrap();
    // Only `AlphaDropout` has a slope that differs from its value.
    let slope = if *dropped == 0.0 { *kept } else { 0.867_257_9 };
    let options = FitOptions {
        loss: Loss::Mae,
        output: Some(format!("{output}_out")),
        learning_rate: (VALUES * ((1 << ROWS) - 1)) as f32 / slope,
        shuffle: false,
        seed,
        ..FitOptions::default()
    };
    let (report, bias) = train(model, &Dataset { inputs: zeros(), labels, weights }, &options);
    assert!(bias.iter().all(|value| (value - value.round()).abs() < 1e-3), "{output}: {bias:?}");
    let is_kept = |at: usize| (bias[at % VALUES].round() as u32 - 1) >> (at / VALUES) & 1 == 1;
    ((0..ROWS * VALUES).map(is_kept).collect(), report.loss)
}

#[test]
fn each_mask_keeps_its_shape_its_rate_and_its_scale() {
    const STEPS: u64 = 200;
    for (file, count) in FILES {
        let graph = downloaded(file);
        let mut model = model(&graph, Backend::Cpu);
        assert_eq!(graph.outputs().len(), count);
        for port in graph.outputs() {
            let name = port.name.strip_suffix("_out").unwrap();
            let &(_, mut group, values) = MASKS.iter().find(|mask| mask.0 == name).unwrap();
            if (file, name) == ("masks_one_row", "batch") {
                // In an example of one row, the two look alike.
                group = BY_ROW;
            }
            let steps: Vec<_> = (0..STEPS).map(|seed| step(&mut model, name, seed)).collect();
            for (kept, loss) in &steps {
                let weighted =
                    |at: usize| (1 << (at / VALUES)) as f32 * values[usize::from(kept[at])];
                let mean = (0..kept.len()).map(weighted).sum::<f32>() / (31 * VALUES) as f32;
                assert_close(&[*loss], &[9.0 - mean], &format!("{file} {name}"));
            }
            for (a, b) in (0..ROWS * VALUES).flat_map(|a| (0..a).map(move |b| (a, b))) {
                let always_agree = steps.iter().all(|(kept, _)| kept[a] == kept[b]);
                assert_eq!(always_agree, group(a) == group(b), "{file} {name}: {a} and {b}");
            }
            let all = steps.iter().flat_map(|(kept, _)| kept);
            let share = all.clone().filter(|&&kept| kept).count() as f32 / all.count() as f32;
            let draws = STEPS as f32 * (group(ROWS * VALUES - 1) + 1) as f32;
            let deviation = (KEEP * (1.0 - KEEP) / draws).sqrt();
            assert!((share - KEEP).abs() < 4.0 * deviation, "{file} {name}: {share}");
        }
    }
}

#[test]
fn the_back_ends_draw_the_same_masks() {
    let graph = downloaded("masks");
    let mut cpu = model(&graph, Backend::Cpu);
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        for name in ["row", "word", "alpha"] {
            assert_eq!(step(&mut model, name, 3).0, step(&mut cpu, name, 3).0, "{name}");
        }
    }
}

#[test]
fn prediction_passes_every_value_on() {
    let x: Vec<f32> = (0..ROWS * VALUES).map(|at| at as f32 / 8.0).collect();
    let expected: Vec<f32> = x.iter().map(|value| value + 1.0).collect();
    let inputs = [("x".to_owned(), Values::F32(x))];
    for (file, _) in FILES {
        let graph = downloaded(file);
        let mut model = model(&graph, Backend::Cpu);
        for port in graph.outputs() {
            let output = block_on(model.predict(&inputs, Some(&port.name))).unwrap();
            assert_close(&output, &expected, &format!("{file} {}", port.name));
        }
    }
}

#[test]
fn word_dropout_replaces_words_only_in_training() {
    const WORDS: usize = 4000;
    let graph = downloaded("masks_words");
    let table = graph.initial_weights();
    let inputs = vec![("x".to_owned(), Values::I32([1, 2].repeat(WORDS / 2)))];
    let labels = Some(Values::F32(vec![9.0; WORDS]));
    let data = Dataset { inputs, labels, weights: None };
    let mut model = model(&graph, Backend::Cpu);
    for (port, shares) in graph.outputs().iter().zip([[0.125, 0.375, 0.5], [0.25, 0.375, 0.375]]) {
        model.set_weights(table).unwrap();
        let output = block_on(model.predict(&data.inputs, Some(&port.name))).unwrap();
        assert_eq!(output, table[1..].repeat(WORDS / 2));

        // Each word's row moves by its share of the batch.
        let output = Some(port.name.clone());
        let usual = FitOptions { learning_rate: 1.0, batch_size: WORDS, ..FitOptions::default() };
        let (_, after) = train(&mut model, &data, &FitOptions { loss: Loss::Mae, output, ..usual });
        for word in 0..3 {
            assert!((after[word] - table[word] - shares[word]).abs() < 0.03, "{after:?} {table:?}");
        }
    }
}

#[test]
fn randomness_is_refused_where_the_file_does_not_show_what_eval_does() {
    let refusal =
        |name| Graph::from_onnx(&read(&format!("refused_{name}.onnx"))).unwrap_err().to_string();
    for name in ["unscaled", "noise", "zoneout"] {
        let error = refusal(name);
        assert!(error.contains(&format!("\"drops.{name}\"")), "{error}");
        assert!(error.contains("F.dropout(torch.ones(shape), p, self.training)"), "{error}");
    }
    let error = refusal("drawn");
    assert!(error.contains("a constant") && error.contains("optimize=False"), "{error}");
}

/// A server compares stored graphs, to learn whether a changed task file still has the task's model.
#[test]
fn channel_dropout_has_the_graph_that_the_first_release_stored() {
    let stored = Graph::from_bytes(&read("channel_dropout.graph")).unwrap();
    assert!(stored.to_bytes() == graph("channel_dropout").to_bytes());
}
