//! A model with no graph, as a file and as it is stored. `python/tests` has it beside PyTorch.

use covey_engine::{FitOptions, Graph};

/// A weight of 2 × 1, a tie to it, a bias in float16 and a count in bytes.
fn file() -> Vec<u8> {
    let header = r#"{"__metadata__":{"again":"weight"},
        "weight":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},
        "bias":{"dtype":"F16","shape":[],"data_offsets":[8,10]},
        "count":{"dtype":"U8","shape":[2],"data_offsets":[10,12]}}"#;
    let values = [&1.5f32.to_le_bytes()[..], &(-2f32).to_le_bytes(), &[0, 0x38], &[3, 255]];
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &values.concat()].concat()
}

#[test]
fn it_is_stored_and_thawed_but_never_run() {
    let graph = Graph::from_safetensors(&file()).unwrap();
    assert_eq!(graph.initial_weights(), [0.5, 1.5, -2.0]);
    let frozen = graph.freeze(&["again".into()]).unwrap();
    let stored = Graph::from_bytes(&frozen.to_bytes()).unwrap();
    assert_eq!(stored.parameter_count(), 1);
    assert_eq!(stored.thawed(&[7.0]).unwrap().initial_weights(), [7.0, 1.5, -2.0]);

    let options = FitOptions::default();
    for error in [
        stored.check_training(&options).unwrap_err(),
        stored.released_fault(&options).unwrap_err(),
        Graph::from_onnx(&stored.to_bytes()).unwrap_err(),
    ] {
        assert!(error.to_string().contains("has no graph"), "{error}");
    }
}

#[test]
fn damage_never_panics() {
    let local = Graph::from_safetensors(&file()).unwrap().set_aside(&["bias".into()]).unwrap();
    let readers = [Graph::from_safetensors, Graph::from_bytes];
    for (whole, read) in [file(), local.to_bytes()].into_iter().zip(readers) {
        let saved = |bytes: &[u8]| {
            let graph = read(bytes)?.with_local()?;
            graph.to_safetensors(graph.initial_weights())
        };
        assert!(saved(&whole).is_ok());
        let mut refused = 0;
        for (at, byte) in (0..whole.len()).flat_map(|at| [0, 1, b'9', 0x7f, 0xff].map(|b| (at, b)))
        {
            let mut damaged = whole.clone();
            damaged[at] = byte;
            refused += usize::from(saved(&damaged).is_err());
        }
        assert!(refused > whole.len());
    }
}
