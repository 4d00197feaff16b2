//! What planning promises: fusion, the order of updates, and the GPU's limits.

use super::machine::Bench;
use crate::ir::Update;
use crate::plan::Kernel;
use crate::step::{self, Job, Recipe};
use crate::{FitOptions, Graph};

#[test]
fn a_dense_step_stores_no_gradient_of_a_weight_or_of_the_input() {
    let graph = Graph::from_onnx(include_bytes!("../../../examples/mnist/2nn.onnx")).unwrap();
    let recipe = Recipe::new(&graph, &FitOptions::default(), false).unwrap();
    let plan = step::plan(&graph, &Job::train(recipe), 10).unwrap();
    let products = plan.calls.iter().filter(|call| matches!(call.kernel, Kernel::MatMul(_)));
    // Three forward, two back to the hidden layers and three updates; then the loss, and a sum
    // for each bias and for the scores.
    assert_eq!((products.count(), plan.calls.len()), (8, 13));
    assert!(plan.memory() < 10 * (784 + 4 * 200 + 50), "{} values", plan.memory());
}

#[test]
fn frozen_layers_cost_no_backward_product() {
    let graph = Graph::from_onnx(include_bytes!("../../../examples/mnist/2nn.onnx")).unwrap();
    let head = graph.freeze(&["0".into(), "2".into()]).unwrap();
    let recipe = Recipe::new(&head, &FitOptions::default(), false).unwrap();
    let plan = step::plan(&head, &Job::train(recipe), 10).unwrap();
    let products = plan.calls.iter().filter(|call| matches!(call.kernel, Kernel::MatMul(_)));
    assert_eq!(products.count(), 4);
}

#[test]
fn updates_see_the_values_from_before_any_of_them() {
    let mut bench = Bench::new();
    let a = bench.given(&[1, 1, 1], vec![2.0]);
    let b = bench.given(&[1, 1, 1], vec![3.0]);
    let c = bench.given(&[1, 1, 1], vec![5.0]);
    let (one, product) = (bench.tape.scalar(1.0).unwrap(), bench.tape.matmul(a, b).unwrap());
    let updates = [
        Update { target: a, scale: one, delta: c },
        Update { target: b, scale: one, delta: product },
        Update { target: c, scale: a, delta: b },
    ];
    bench.check_updates(&updates, &[(0, vec![7.0]), (1, vec![9.0]), (2, vec![11.0])], 0.0);
}

#[cfg(feature = "gpu")]
mod gpu {
    use pollster::block_on;

    use super::super::machine::{KEY, gpu, start};
    use crate::Error;
    use crate::cache::Key;
    use crate::data::Column;
    use crate::device::Device;
    use crate::ir::{Op, SlidingWindow, Tape};
    use crate::plan::{self, Local, Plan};

    /// Gives back the rows that it is fed.
    fn echo(rows: usize, width: usize) -> Plan {
        let mut tape = Tape::default();
        let x = tape.push(Op::Feed(0), &[], vec![rows, width]).unwrap();
        plan::compile(&tape, &[x], &[], &[]).unwrap()
    }

    #[test]
    fn data_too_long_for_one_buffer_is_split() {
        let mut device = gpu(&[]);
        device.context.largest_buffer = 1000;
        let mut device = Device::Gpu(device);
        let column = Column { values: (0..3000u16).map(f32::from).collect(), width: 3 };
        let mut run = start(&mut device, Key { rows: 5, ..KEY }, &echo(5, 3), vec![column]);
        let rows = [999, 0, 333, 332, 700];
        block_on(run.step(&rows)).unwrap();
        let expected = rows.map(|row| [0, 1, 2].map(|at| (3 * row + at) as f32)).concat();
        assert_eq!(block_on(run.result(5, 15)).unwrap(), expected);
    }

    #[test]
    fn a_tensor_too_long_for_one_buffer_is_an_error_that_leaves_the_device_usable() {
        let mut device = gpu(&[2]);
        device.context.largest_buffer = 1000;
        // The constant is uploaded, and then destroyed with its upload still queued.
        let locals = vec![Local::Constant([1.0].into()), Local::Scratch(1001)];
        let plan = Plan { locals, ..Plan::default() };
        let error = device.start(&[KEY], &|_| Ok(plan.clone()), &[]).err().unwrap();
        assert!(
            matches!(&error, Error::BackendUnavailable(why) if why.contains("1001")),
            "{error}"
        );
        device.write(0, &[1.0, 2.0]).unwrap();
        assert_eq!(block_on(device.read(0..1)), Ok(vec![1.0, 2.0]));
    }

    #[test]
    fn a_tensor_past_128_mib_is_computed_or_refused() {
        let len = (1 << 25) + 1;
        let mut tape = Tape::default();
        let ones = tape.filled(1.0, &[len]).unwrap();
        let stored = tape.push(Op::Pack, &[ones], vec![len]).unwrap();
        let last = tape.slice(stored, 0, len - 1, 1).unwrap();
        let plan = plan::compile(&tape, &[last], &[], &[]).unwrap();
        let mut device = gpu(&[]);
        let fits = len <= device.context.largest_buffer;
        match device.start(&[KEY], &|_| Ok(plan.clone()), &[]) {
            Ok(mut run) => {
                block_on(run.step(&[0])).unwrap();
                assert_eq!(block_on(run.result(1, 1)), Ok(vec![1.0]));
            }
            Err(error) => {
                assert!(!fits && matches!(error, Error::BackendUnavailable(_)), "{error}")
            }
        }
    }

    #[test]
    fn a_loop_that_the_adapter_would_cut_short_is_refused() {
        let (side, one) = ([300, 300], [1, 1]);
        let window = SlidingWindow {
            channels: 1,
            images: 1,
            input: side,
            output: one,
            kernel: side,
            stride: one,
            dilation: one,
            pad: [0, 0],
        };
        let mut tape = Tape::default();
        let x = tape.filled(1.0, &[1, 1, 300, 300]).unwrap();
        let y = tape.push(Op::MaxPool(window), &[x], window.output_shape()).unwrap();
        let plan = plan::compile(&tape, &[y], &[], &[]).unwrap();
        let mut device = gpu(&[]);
        device.context.cuts_loops = true;
        let error = device.start(&[KEY], &|_| Ok(plan.clone()), &[]).err().unwrap();
        assert!(error.to_string().contains("cut the loops"), "{error}");
    }

    #[test]
    fn a_lost_device_gives_an_error_and_no_values() {
        let mut device = gpu(&[2]);
        device.context.device.destroy();
        assert!(matches!(block_on(device.read(0..1)), Err(Error::DeviceLost(_))));
        assert!(matches!(device.write(0, &[0.0; 2]), Err(Error::DeviceLost(_))));
    }
}
