//! Freezing tensors in a graph, so that clients neither train nor upload them.

use covey_engine::{Error, FitOptions, Graph};
use pollster::block_on;

use crate::support::{BACKENDS, Case, assert_close, case, graph, model, train};

fn freeze(graph: &Graph, patterns: &[&str]) -> Result<Graph, Error> {
    graph.freeze(&patterns.iter().map(|&pattern| pattern.into()).collect::<Vec<_>>())
}

#[test]
fn a_stored_frozen_graph_trains_as_pytorch_does() {
    for name in ["residual_frozen", "adamw_frozen"] {
        let Case { graph: whole, data, options, expected } = case(name);
        let frozen = whole.freeze(&options.freeze).unwrap();
        let bare = Graph::from_bytes(&frozen.to_bytes()).unwrap();
        assert_eq!((bare.to_bytes(), bare.frozen()), (frozen.to_bytes(), frozen.frozen()));
        let held: usize =
            bare.frozen().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        assert!(held > 0 && held + bare.parameter_count() == whole.parameter_count());
        let state = |graph: &Graph, weights| {
            let tensors = graph.state(weights).unwrap().into_iter();
            Vec::from_iter(tensors.map(|each| (each.name, each.shape, each.values)))
        };
        assert_eq!(state(&bare, frozen.initial_weights()), state(&whole, whole.initial_weights()));

        let options = FitOptions { freeze: Vec::new(), ..options };
        for &backend in BACKENDS {
            let mut model = model(&bare, backend);
            model.set_weights(frozen.initial_weights()).unwrap();
            block_on(model.fit(&data, &options).unwrap().finish()).unwrap();
            let weights = block_on(model.weights()).unwrap();
            for one in bare.parameters() {
                assert_close(
                    &weights[one.range.clone()],
                    &expected.weights_after[&one.name],
                    &one.name,
                );
            }
            let saved = Graph::from_onnx(&bare.to_onnx(&weights).unwrap()).unwrap();
            assert_eq!(saved.to_bytes(), whole.to_bytes());
        }
    }
}

#[test]
fn patterns_match_names_modules_and_tied_names() {
    let names = |graph: &Graph, patterns: &[&str]| -> Vec<String> {
        freeze(graph, patterns).unwrap().frozen().into_iter().map(|(name, _)| name).collect()
    };
    let residual = graph("residual");
    assert_eq!(names(&residual, &["head.2"]), ["head.2.weight", "head.2.bias"]);
    assert_eq!(names(&residual, &["b*.0.w*t"]), ["body.0.weight", "block.0.weight"]);
    assert_eq!(names(&residual, &["*y.0", "body.0"]), ["body.0.weight"]);
    assert_eq!(names(&graph("decoder"), &["words"]), ["head.weight"]);

    for (patterns, cause) in [
        (&["hea"][..], "\"hea\" to freeze matches no parameter"),
        (&["head", "tail*"], "\"tail*\""),
        (&["*"], "nothing to train"),
        (&["*.weight", "*.bias"], "nothing to train"),
    ] {
        let error = freeze(&residual, patterns).unwrap_err();
        assert!(matches!(&error, Error::InvalidOptions(why) if why.contains(cause)), "{error}");
    }
    let once = freeze(&residual, &["body"]).unwrap();
    assert_eq!(freeze(&once, &["body"]).unwrap().to_bytes(), once.to_bytes());
}

#[test]
fn trainable_is_the_opposite_of_freeze() {
    let residual = graph("residual");
    let only = |patterns: &[&str]| {
        residual.train_only(&Vec::from_iter(patterns.iter().map(|&one| one.into())))
    };
    let others = freeze(&residual, &["b*"]).unwrap();
    assert_eq!(only(&["head"]).unwrap().to_bytes(), others.to_bytes());
    assert_eq!(only(&[]).unwrap().to_bytes(), residual.to_bytes());
    let tied = graph("decoder").train_only(&["words".into()]).unwrap();
    assert_eq!(Vec::from_iter(tied.parameters().iter().map(|one| &one.name)), ["head.weight"]);
    for (pattern, cause) in
        [("hea", "\"hea\" to train matches no"), ("*running*", "nothing to train")]
    {
        let error = only(&[pattern]).unwrap_err();
        assert!(matches!(&error, Error::InvalidOptions(why) if why.contains(cause)), "{error}");
    }
}

#[test]
fn freezing_in_the_options_lasts_for_one_fit() {
    let Case { graph, data, options, .. } = case("adamw_frozen");
    let first = graph.parameters()[0].range.clone();
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        let (_, weights) = train(&mut model, &data, &options);
        assert_eq!(weights[first.clone()], graph.initial_weights()[first.clone()]);
        let (_, weights) =
            train(&mut model, &data, &FitOptions { freeze: Vec::new(), ..options.clone() });
        assert_ne!(weights[first.clone()], graph.initial_weights()[first.clone()]);
    }
}

#[test]
fn what_is_set_aside_trains_again_from_the_stored_graph_and_is_not_pulled() {
    let Case { graph: whole, data, options, expected } = case("residual");
    let aside = whole.set_aside(&["head".into()]).unwrap();
    assert!(aside.parameters().iter().all(|one| !one.name.starts_with("head.")));
    let own = Graph::from_bytes(&aside.to_bytes()).unwrap().with_local().unwrap();
    for (one, former) in own.parameters().iter().zip(whole.parameters()) {
        assert_eq!((&one.name, one.local), (&former.name, one.name.starts_with("head.")));
        let [values, former] =
            [&own, &whole].map(|graph| &graph.initial_weights()[one.range.clone()]);
        assert_eq!(values == former, one.local || former.iter().all(|&value| value == 0.0));
    }
    let saved = Graph::from_onnx(&own.to_onnx(whole.initial_weights()).unwrap()).unwrap();
    assert_eq!(saved.to_bytes(), whole.to_bytes());

    for &backend in BACKENDS {
        let mut model = model(&own, backend);
        let mut trained = |options: &FitOptions| {
            model.set_weights(whole.initial_weights()).unwrap();
            block_on(model.fit(&data, options).unwrap().finish()).unwrap();
            block_on(model.weights()).unwrap()
        };
        let weights = trained(&options);
        for one in own.parameters() {
            assert_close(
                &weights[one.range.clone()],
                &expected.weights_after[&one.name],
                &one.name,
            );
        }
        // The pull first acts in the second step, and reaches the other parameters in the third.
        let [free, pulled] = [0.0, 5.0].map(|proximal| {
            trained(&FitOptions { proximal, max_steps: Some(2), ..options.clone() })
        });
        for one in own.parameters().iter().filter(|one| one.name.ends_with("weight")) {
            assert_eq!(
                free[one.range.clone()] == pulled[one.range.clone()],
                one.local,
                "{}",
                one.name
            );
        }
    }
}
