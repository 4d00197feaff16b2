//! An honest GPU passes its check against the CPU, and the check leaves no trace.

use covey_engine::{Backend, FitOptions, Optimizer, Query, Values};
use pollster::block_on;

use crate::pytorch::CASES;
use crate::support::{Case, assert_close, case, model, train};

#[test]
fn every_model_of_the_zoo_passes_before_and_after_training() {
    for name in CASES {
        let Case { graph, data, options, .. } = case(name);
        let mut model = model(&graph, Backend::WebGpu);
        assert_eq!(
            block_on(model.check_predict(&data.inputs, Query::Output(None))),
            Ok(()),
            "{name}"
        );
        assert_eq!(block_on(model.check_fit(&data, &options)), Ok(()), "{name}");
        // This one has a value only at its first weights.
        if *name != "singular" {
            train(&mut model, &data, &options);
        }
        let adam = FitOptions { optimizer: Optimizer::Adam, batch_size: 2, ..options };
        model.distrust();
        assert_eq!(block_on(model.check_fit(&data, &adam)), Ok(()), "{name}, trained");
    }
}

#[test]
fn a_check_changes_neither_the_weights_nor_the_next_fit() {
    let Case { graph, data, options, .. } = case("residual");
    let options = FitOptions { optimizer: Optimizer::Adam, shuffle: true, seed: 7, ..options };
    let unchecked = train(&mut model(&graph, Backend::WebGpu), &data, &options);
    let mut model = model(&graph, Backend::WebGpu);
    block_on(model.check_fit(&data, &options)).unwrap();
    let report = block_on(model.fit(&data, &options).unwrap().finish()).unwrap();
    assert_eq!((report, block_on(model.weights()).unwrap()), unchecked);
}

#[test]
fn predictions_that_are_read_together_keep_their_order() {
    let Case { graph, data, expected, .. } = case("dense");
    let inputs = data.inputs;
    let Values::F32(x) = &inputs[0].1 else { unreachable!() };
    // More batches than are held at once, and a short one.
    let many = [(inputs[0].0.clone(), Values::F32(x.repeat(700)))];
    let output = block_on(model(&graph, Backend::WebGpu).predict(&many, None)).unwrap();
    assert_close(&output, &expected.output.repeat(700), "the output");
}
