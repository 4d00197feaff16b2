//! Driving a model: slices, shuffling, memory, divergence, and bad data and options.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use covey_engine::{Backend, Dataset, Error, FitOptions, Graph, Loss, Model, Optimizer, Values};
use pollster::block_on;

use crate::pytorch::CASES;
use crate::support::{BACKENDS, Case, assert_close, case, model, train};

fn floats(data: &mut Dataset, input: usize) -> &mut Vec<f32> {
    match &mut data.inputs[input].1 {
        Values::F32(values) => values,
        _ => unreachable!("the fixtures give floats"),
    }
}

#[test]
fn slices_of_any_size_train_alike() {
    let Case { graph, data, options, .. } = case("dense");
    // Enough steps for several submissions to a GPU, with a wait among them.
    let options = FitOptions { epochs: 75, shuffle: true, learning_rate: 0.01, ..options.clone() };
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        let whole = train(&mut model, &data, &options);

        model.set_weights(graph.initial_weights()).unwrap();
        let mut fit = model.fit(&data, &options).unwrap();
        assert_eq!(fit.total_steps(), 300);
        let done = [0, 1, 6, 40, 1000, 1].map(|steps| block_on(fit.advance(steps)).unwrap());
        assert_eq!(done, [0, 1, 7, 47, 300, 300]);
        let report = block_on(fit.finish()).unwrap();
        assert_eq!((report, block_on(model.weights()).unwrap()), whole);
    }
}

#[test]
fn dropping_a_fit_keeps_the_steps_that_were_done() {
    let Case { graph, data, options, .. } = case("dense");
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        drop(model.fit(&data, &options).unwrap());
        block_on(model.fit(&data, &options).unwrap().advance(2)).unwrap();
        let stopped = block_on(model.weights()).unwrap();

        let two_steps = FitOptions { max_steps: Some(2), ..options.clone() };
        let (report, weights) = train(&mut model, &data, &two_steps);
        assert_eq!((report.steps, report.examples), (2, 8));
        assert_eq!(stopped, weights);
    }
}

#[test]
fn the_seed_decides_the_shuffle_and_every_row_is_seen_once_an_epoch() {
    let Case { graph, data, options, .. } = case("weighted");
    let shuffled = |seed| FitOptions { shuffle: true, seed, ..options.clone() };
    let (_, first) = train(&mut model(&graph, Backend::Cpu), &data, &shuffled(1));
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        assert_close(&train(&mut model, &data, &shuffled(1)).1, &first, "the same seed");
        assert_ne!(train(&mut model, &data, &shuffled(2)).1, first);

        // Weights that stand still give the mean loss of the rows, in whatever order.
        let [plain, mixed] = [options.clone(), shuffled(3)].map(|options| {
            train(&mut model, &data, &FitOptions { learning_rate: 0.0, ..options.clone() }).0.loss
        });
        assert_close(&[mixed], &[plain], "the loss");
    }
}

#[test]
fn a_batch_may_be_one_row_or_larger_than_the_data() {
    let Case { graph, data, options, .. } = case("conv");
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        let mut at =
            |batch_size| train(&mut model, &data, &FitOptions { batch_size, ..options.clone() });
        assert_eq!(at(usize::MAX), at(14));
        assert_eq!(at(1).0.steps, 14);
    }
}

#[test]
fn a_batch_whose_weights_are_all_zero_changes_nothing() {
    let Case { graph, mut data, options, .. } = case("dense");
    data.weights = Some((0..14).map(|row| if row < 4 { 0.0 } else { 3e38 }).collect());
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        let first = FitOptions { max_steps: Some(1), ..options.clone() };
        assert_eq!(train(&mut model, &data, &first).1, graph.initial_weights());
        let (report, weights) = train(&mut model, &data, &options);
        assert!(report.loss.is_finite() && weights.iter().all(|weight| weight.is_finite()));
    }
}

#[test]
fn prediction_takes_any_number_of_rows() {
    let Case { graph, mut data, expected, .. } = case("conv");
    let x = floats(&mut data, 0).repeat(40);
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        for rows in [0, 1, 256, 560] {
            let inputs = [("x".to_owned(), Values::F32(x[..64 * rows].to_vec()))];
            let output = block_on(model.predict(&inputs, None)).unwrap();
            assert_close(&output, &expected.output.repeat(40)[..3 * rows], "output");
        }
        let error = block_on(model.predict(&data.inputs, Some("scores"))).unwrap_err();
        assert!(error.to_string().contains("no output \"scores\""), "{error}");
    }
}

#[test]
fn nan_passes_through_relu_and_pooling_into_the_report() {
    for name in ["dense", "conv"] {
        let Case { graph, data, options, .. } = case(name);
        for &backend in BACKENDS {
            let mut model = model(&graph, backend);
            for nan in [f32::NAN, -f32::NAN] {
                let mut weights = graph.initial_weights().to_vec();
                weights[0] = nan;
                model.set_weights(&weights).unwrap();
                let report = block_on(model.fit(&data, &options).unwrap().finish()).unwrap();
                assert!(report.loss.is_nan(), "{name} on {backend:?}: {report:?}");
                assert!(block_on(model.weights()).unwrap().last().unwrap().is_nan());
            }
            let (report, _) =
                train(&mut model, &data, &FitOptions { learning_rate: 1e30, ..options.clone() });
            assert!(!report.loss.is_finite(), "{name} on {backend:?}: {report:?}");
        }
    }
}

#[test]
fn a_step_on_the_cpu_allocates_nothing() {
    for name in CASES {
        let Case { graph, data, options, .. } = case(name);
        let mut model = model(&graph, Backend::Cpu);
        let options = FitOptions { epochs: 27, shuffle: true, ..options };
        let mut fit = model.fit(&data, &options).unwrap();
        // `block_on` allocates, and on the CPU one poll is enough.
        let mut steps = pin!(fit.advance(27));
        let used = allocation_counter::measure(|| {
            let done = steps.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            assert_eq!(done, Poll::Ready(Ok(27)));
        });
        assert_eq!(used.count_total, 0, "{name}");
    }
}

#[test]
fn memory_stays_flat_over_hundreds_of_fits() {
    let Case { graph, data, options, .. } = case("conv");
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        // More batch sizes than the cache has room for, so plans are evicted all the time.
        let mut cycles = |count: usize| {
            for batch_size in (1..=14).cycle().take(14 * count) {
                let optimizer = [Optimizer::Sgd, Optimizer::Adam][batch_size / 8];
                train(&mut model, &data, &FitOptions { batch_size, optimizer, ..options.clone() });
            }
        };
        cycles(15);
        let grown = allocation_counter::measure(|| cycles(15)).bytes_current;
        assert!(grown < 4096, "{backend:?} grew by {grown} bytes");
    }
}

#[test]
fn auto_keeps_a_small_model_on_the_cpu() {
    let model = block_on(Model::new(case("dense").graph, Backend::Auto)).unwrap();
    assert_eq!(model.backend(), Backend::Cpu);
}

#[test]
fn a_model_and_its_futures_can_move_between_threads() {
    fn moved<T: Send>(value: T) -> T {
        std::thread::scope(|scope| scope.spawn(|| value).join().unwrap())
    }
    let Case { graph, data, options, .. } = case("dense");
    let (graph, data): (Graph, Dataset) = moved((graph, data));
    let mut model = moved(block_on(moved(Model::new(graph, Backend::Cpu))).unwrap());
    assert_eq!(block_on(moved(model.predict(&data.inputs, None))).unwrap().len(), 42);
    assert_eq!(block_on(moved(model.fit(&data, &options).unwrap().finish())).unwrap().steps, 4);
    assert_eq!(block_on(moved(model.weights())).unwrap().len(), 430);
}

#[test]
fn bad_data_is_refused_with_its_input_and_row() {
    let Case { graph, data, options, .. } = case("two_inputs");
    assert_eq!(data.validate(&graph, &options), Ok(14));
    type Spoil = fn(&mut Dataset);
    // The inputs are "counts", of width 2, and "x", of width 3.
    let faults: [(Spoil, &str); 16] = [
        (|d| d.inputs[0].0 = "z".into(), "no input \"z\"; it has \"x\", \"counts\""),
        (|d| d.inputs.truncate(1), "input \"x\" is missing"),
        (|d| d.inputs.push(d.inputs[1].clone()), "input \"x\" is given twice"),
        (|d| floats(d, 1).push(0.0), "input \"x\" has 43 values"),
        (|d| floats(d, 0).truncate(26), "input \"counts\" has 13 rows"),
        (|d| floats(d, 1)[16] = f32::NAN, "input \"x\" has NaN or infinity in row 5"),
        (|d| floats(d, 1)[0] = f32::INFINITY, "infinity in row 0"),
        (|d| floats(d, 0)[7] = 0.5, "unlike row 3"),
        (|d| d.inputs[0].1 = Values::I32(vec![i32::MAX; 28]), "unlike row 0"),
        (|d| (0..2).for_each(|input| floats(d, input).clear()), "no rows"),
        (|d| d.labels = Some(Values::I32(vec![0; 13])), "14 rows but 13 labels"),
        (|d| d.labels = Some(Values::I32((0..14).collect())), "label of row 3 is 3"),
        (|d| d.labels = Some(Values::F32(vec![0.5; 14])), "label of row 0 is 0.5"),
        (|d| d.weights = Some(vec![1.0]), "14 rows but 1 weights"),
        (|d| d.weights = Some(vec![-1.0; 14]), "weight of row 0 is -1"),
        (|d| d.weights = Some(vec![0.0; 14]), "every weight is 0"),
    ];
    let mut model = model(&graph, Backend::Cpu);
    for (spoil, expected) in faults {
        let mut data = data.clone();
        spoil(&mut data);
        let error = data.validate(&graph, &options).unwrap_err();
        assert!(matches!(&error, Error::InvalidData(cause) if cause.contains(expected)), "{error}");
        assert_eq!(model.fit(&data, &options).err(), Some(error));
    }
    assert!(matches!(model.set_weights(&[0.0]), Err(Error::InvalidData(_))));
}

#[test]
fn bad_options_are_refused() {
    let Case { graph, data, options, .. } = case("dense");
    assert_eq!(graph.check_training(&options), Ok(()));
    let mut model = model(&graph, Backend::Cpu);
    for bad in [
        FitOptions { learning_rate: f32::NAN, ..options.clone() },
        FitOptions { learning_rate: -0.1, ..options.clone() },
        FitOptions { momentum: 1.0, ..options.clone() },
        FitOptions { weight_decay: Some(-0.1), ..options.clone() },
        FitOptions { max_grad_norm: Some(0.0), ..options.clone() },
        FitOptions { output: Some("scores".into()), ..options.clone() },
        FitOptions { loss: Loss::Output("loss".into()), ..options.clone() },
        FitOptions { freeze: vec!["nothing".into()], ..options.clone() },
        FitOptions { epochs: 0, ..options.clone() },
        FitOptions { batch_size: 0, ..options.clone() },
        FitOptions { max_steps: Some(0), ..options.clone() },
    ] {
        assert!(matches!(graph.check_training(&bad), Err(Error::InvalidOptions(_))), "{bad:?}");
        assert!(matches!(model.fit(&data, &bad), Err(Error::InvalidOptions(_))), "{bad:?}");
    }
    let error = graph
        .check_training(&FitOptions { batch_size: usize::MAX, ..options.clone() })
        .unwrap_err();
    assert!(error.to_string().contains("past the limit"), "{error}");

    assert_eq!("cross-entropy".parse(), Ok(Loss::CrossEntropy));
    assert_eq!("sgd".parse(), Ok(Optimizer::Sgd));
    assert!("lbfgs".parse::<Optimizer>().unwrap_err().to_string().contains("use \"sgd\""));
}
