//! Each kernel against plain loops, on shapes that fit no tile.

use super::machine::Bench;
use crate::ir::{Func, Op, Reduction, RowFunc, SlidingWindow, Update};

/// Batch, m, n and k. They cross every tile edge and block size, and reach all three shaders.
const PRODUCTS: [[usize; 4]; 14] = [
    [1, 1, 1, 1],
    [1, 1, 37, 70],
    [1, 37, 1, 70],
    [1, 19, 21, 1],
    [3, 2, 3, 5],
    [1, 10, 200, 67],
    [1, 7, 531, 33],
    [2, 23, 17, 131],
    [1, 200, 83, 10],
    [1, 5, 6, 2051],
    [2, 33, 70, 41],
    [1, 261, 259, 130],
    [1, 16, 32, 64],
    [1, 2, 3, 70_001],
];

fn multiply(a: &[f32], b: &[f32], [batch, m, n, k]: [usize; 4]) -> Vec<f32> {
    let sum = |at: usize| {
        let (matrix, column) = (at / (m * n), at % n);
        (0..k).map(|step| a[at / n * k + step] * b[(matrix * k + step) * n + column]).sum()
    };
    (0..batch * m * n).map(sum).collect()
}

#[test]
fn products_in_every_layout_with_bias_relu_and_gate() {
    let mut bench = Bench::new();
    let mut results = Vec::new();
    for size @ [batch, m, n, k] in PRODUCTS {
        for layout in 0..4 {
            let (a, left) = bench.matrices([batch, m, k], layout & 1 != 0);
            let (b, right) = bench.matrices([batch, k, n], layout & 2 != 0);
            let sums = multiply(&left, &right, size);
            results.push((bench.tape.matmul(a, b).unwrap(), sums.clone()));

            for by_row in [false, true] {
                let (bias, biases) = bench.random(&if by_row { [m, 1] } else { [1, n] });
                let (gate, gates) = bench.matrices([batch, m, n], by_row && layout == 0);
                let y = bench.tape.matmul(a, b).unwrap();
                let y = bench.tape.binary(Func::Add, y, bias).unwrap();
                let y = bench.tape.unary(Func::Relu, y).unwrap();
                let y = bench.tape.binary(Func::Gate, y, gate).unwrap();
                let value = |at: usize| {
                    let bias = biases[if by_row { at / n % m } else { at % n }];
                    if gates[at] > 0.0 { (sums[at] + bias).max(0.0) } else { 0.0 }
                };
                results.push((y, (0..sums.len()).map(value).collect()));
            }
        }
    }
    bench.check(&results, 0.0);
}

#[test]
fn products_update_weights_in_either_layout() {
    let mut bench = Bench::new();
    let scale = bench.given(&[1], vec![-0.5]);
    let (mut updates, mut expected) = (Vec::new(), Vec::new());
    for size @ [batch, m, n, k] in PRODUCTS {
        for layout in 0..8 {
            let (a, left) = bench.matrices([batch, m, k], layout & 1 != 0);
            let (b, right) = bench.matrices([batch, k, n], layout & 2 != 0);
            let mut delta = bench.tape.matmul(a, b).unwrap();
            let mut sums = multiply(&left, &right, size);
            if layout & 4 != 0 {
                delta = bench.tape.transpose(delta).unwrap();
                let turned = |at: usize| sums[at / (m * n) * m * n + at % m * n + at / m % n];
                sums = (0..sums.len()).map(turned).collect();
            }
            let (target, before) = bench.random(&bench.tape.shape(delta));
            updates.push(Update { target, scale, delta });
            let after = before.iter().zip(sums).map(|(weight, sum)| weight - 0.5 * sum);
            expected.push((bench.shared.len() - 1, after.collect()));
        }
    }
    bench.check_updates(&updates, &expected, 0.0);
}

#[test]
fn functions_on_awkward_values() {
    let values = [-90.0, -3.0, -1.0, -0.3, 0.0, 1e-4, 0.5, 2.0, 30.0, f32::NAN];
    fn gelu(x: f64) -> f64 {
        x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)) / 2.0
    }
    type Plain = fn(f64, f64) -> f64;
    let plain: [(Func, Plain); 32] = [
        (Func::Copy, |a, _| a),
        (Func::Neg, |a, _| -a),
        (Func::Abs, |a, _| a.abs()),
        (Func::Sign, |a, _| if a == 0.0 { 0.0 } else { a / a.abs() }),
        (Func::Relu, |a, _| (a + a.abs()) / 2.0),
        (Func::Sigmoid, |a, _| a.exp() / (1.0 + a.exp())),
        (Func::Tanh, |a, _| a.tanh()),
        (Func::Exp, |a, _| a.exp()),
        (Func::Log, |a, _| a.ln()),
        (Func::Sqrt, |a, _| a.sqrt()),
        (Func::Erf, |a, _| libm::erf(a)),
        (Func::Add, |a, b| a + b),
        (Func::Sub, |a, b| a - b),
        (Func::Mul, |a, b| a * b),
        (Func::Div, |a, b| a / b),
        (Func::Pow, f64::powf),
        (Func::Gate, |a, b| if b <= 0.0 { 0.0 } else { a }),
        (Func::Unless, |a, b| if b <= 0.0 { a } else { 0.0 }),
        (Func::Less, |a, b| f64::from(a < b)),
        (Func::AtMost, |a, b| f64::from(a <= b)),
        (Func::Equal, |a, b| f64::from(a == b)),
        (Func::Max, |a, b| (a + b + (a - b).abs()) / 2.0),
        (Func::Min, |a, b| (a + b - (a - b).abs()) / 2.0),
        (Func::Floor, |a, _| a.floor()),
        (Func::Round, |a, _| a.round_ties_even()),
        (Func::Sin, |a, _| a.sin()),
        (Func::Cos, |a, _| a.cos()),
        (Func::Softplus, |a, _| a.exp().ln_1p()),
        (Func::Gelu, |a, _| gelu(a)),
        (Func::GeluSlope, |a, b| a * (gelu(b + 1e-6) - gelu(b - 1e-6)) / 2e-6),
        (Func::SigmoidSlope, |a, b| a * b * (1.0 - b)),
        (Func::TanhSlope, |a, b| a * (1.0 - b) * (1.0 + b)),
    ];
    let others = [-2.0, -0.5, 1.0, 2.0, 3.0];
    let mut bench = Bench::new();
    let a = bench.given(&[values.len(), 1], values.to_vec());
    let b = bench.given(&[others.len()], others.to_vec());
    let results = plain.map(|(func, plain)| {
        let rows = values.map(|a| others.map(|b| plain(a.into(), b.into()) as f32));
        (bench.tape.binary(func, a, b).unwrap(), rows.concat())
    });
    bench.check(&results, 1e-5);
}

#[test]
fn reductions_over_every_set_of_axes() {
    let shape = [3, 1, 301, 5];
    let mut bench = Bench::new();
    let mut results = Vec::new();
    for by_columns in [false, true] {
        let (x, values) = bench.matrices([3, 301, 5], by_columns);
        let x = bench.tape.reshape(x, &shape).unwrap();
        for set in 1..16 {
            let axes: Vec<usize> = (0..4).filter(|axis| set >> axis & 1 != 0).collect();
            let kept = [0, 2, 3].map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] });
            let mut sums = vec![0.0; kept.iter().product()];
            let mut peaks = vec![f32::MIN; sums.len()];
            for (at, &value) in values.iter().enumerate() {
                let to = (at / 1505 % kept[0] * kept[1] + at / 5 % 301 % kept[1]) * kept[2]
                    + at % 5 % kept[2];
                sums[to] += value;
                peaks[to] = peaks[to].max(value);
            }
            results.push((bench.tape.reduce(Reduction::Sum, x, &axes).unwrap(), sums));
            results.push((bench.tape.reduce(Reduction::Max, x, &axes).unwrap(), peaks));
        }
    }
    bench.check(&results, 0.0);
}

#[test]
fn a_dispatch_past_65535_workgroups_covers_every_value() {
    let mut bench = Bench::new();
    let ((a, rows), (b, columns)) = (bench.random(&[2051, 1]), bench.random(&[2053]));
    assert!(rows.len() * columns.len() > 64 * 65_535);
    let sums = rows.iter().flat_map(|a| columns.iter().map(move |b| a + b)).collect();
    let y = bench.tape.binary(Func::Add, a, b).unwrap();
    bench.check(&[(y, sums)], 0.0);
}

fn random_window(random: &mut fastrand::Rng, same: bool) -> SlidingWindow {
    let mut pair =
        |range: std::ops::RangeInclusive<u32>| [0; 2].map(|_| random.u32(range.clone()) as usize);
    let (kernel, dilation, input) = (pair(1..=4), pair(1..=2), pair(1..=9));
    let reach = [0, 1].map(|axis| (kernel[axis] - 1) * dilation[axis] + 1);
    let (stride, pad, output) = match same {
        true => ([1, 1], reach.map(|reach| reach / 2), input),
        false => (pair(1..=3), pair(0..=3), pair(1..=6)),
    };
    let [channels, images] = pair(1..=3);
    SlidingWindow { channels, images, input, output, kernel, stride, dilation, pad }
}

/// For each value of the unfolded tensor, its window and, unless it is padding, its source.
fn taps(w: &SlidingWindow) -> Vec<(usize, Option<usize>)> {
    let shape = w.unfolded_shape();
    let tap = |mut at: usize| {
        let mut index = [0; 6];
        for axis in (0..6).rev() {
            (index[axis], at) = (at % shape[axis], at / shape[axis]);
        }
        let plane = index[0] * w.images + index[3];
        let along = |axis: usize| {
            let padded = index[4 + axis] * w.stride[axis] + index[1 + axis] * w.dilation[axis];
            padded.checked_sub(w.pad[axis]).filter(|&at| at < w.input[axis])
        };
        let source = along(0).zip(along(1)).map(|(y, x)| (plane * w.input[0] + y) * w.input[1] + x);
        ((plane * w.output[0] + index[4]) * w.output[1] + index[5], source)
    };
    (0..shape.iter().product()).map(tap).collect()
}

#[test]
fn windows_of_random_shapes() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut bench = Bench::new();
    let mut results = Vec::new();
    for case in 0..90 {
        let w = random_window(&mut random, case % 3 == 0);
        let shape = vec![w.channels, w.images, w.input[0], w.input[1]];
        let (x, inputs) = bench.random(&shape);
        let (patches, patch_values) = bench.random(&w.unfolded_shape());
        let (g, gradients) = bench.random(&w.output_shape());

        let mut unfolded = Vec::new();
        let mut folded = vec![0.0; inputs.len()];
        let mut winners: Vec<Option<usize>> = vec![None; gradients.len()];
        for (at, (window, source)) in taps(&w).into_iter().enumerate() {
            unfolded.push(source.map_or(0.0, |source| inputs[source]));
            let Some(source) = source else { continue };
            folded[source] += patch_values[at];
            if winners[window].is_none_or(|winner| inputs[source] > inputs[winner]) {
                winners[window] = Some(source);
            }
        }
        let maxima = winners.iter().map(|w| w.map_or(f32::NEG_INFINITY, |at| inputs[at])).collect();
        let mut unpooled = vec![0.0; inputs.len()];
        for (winner, gradient) in winners.iter().zip(gradients) {
            winner.inspect(|&at| unpooled[at] += gradient);
        }

        let tape = &mut bench.tape;
        let pooled = tape.push(Op::MaxPool(w), &[x], w.output_shape()).unwrap();
        results.extend([
            (tape.push(Op::Unfold(w), &[x], w.unfolded_shape()).unwrap(), unfolded),
            (tape.push(Op::Fold(w), &[patches], shape).unwrap(), folded),
            (pooled, maxima),
            (tape.gradients(pooled, g, &[x]).unwrap()[0].unwrap(), unpooled),
        ]);
    }
    bench.check(&results, 0.0);
}

#[test]
fn cross_entropy_of_extreme_logits() {
    let mut bench = Bench::new();
    let logits = bench.given(&[3, 2], vec![1000.0, -1000.0, 1000.0, -1000.0, 5.0, 5.0]);
    let labels = bench.given(&[3, 1], vec![0.0, 1.0, 1.0]);
    let shares = bench.given(&[3, 1], vec![1.0, 0.5, 0.25]);
    let gradient =
        bench.tape.push(Op::CrossEntropy, &[logits, labels, shares], vec![3, 2]).unwrap();
    let scores = bench.tape.push(Op::Second, &[gradient], vec![3, 2]).unwrap();
    let expected = [
        (gradient, vec![0.0, 0.0, 0.5, -0.5, 0.125, -0.125]),
        (scores, vec![0.0, 1.0, 2000.0, 0.0, std::f32::consts::LN_2, 0.0]),
    ];
    bench.check(&expected, 1e-6);
}

#[test]
fn the_series_are_close_everywhere() {
    for x in (-8500..8800).map(|step| step as f32 / 100.0).chain([1e-9, 1e-3, -0.099, 0.199]) {
        let wide = f64::from(x);
        let cases =
            [(Func::Exp, wide.exp()), (Func::Tanh, wide.tanh()), (Func::Erf, libm::erf(wide))];
        for (func, exact) in cases {
            let error = f64::from(func.apply(x, 0.0)) / exact - 1.0;
            assert!(error.abs() < 4e-6 || x == 0.0, "{func:?}({x}) is off by {error}");
        }
    }
    let ends = [f32::NEG_INFINITY, -200.0, 89.0, f32::INFINITY].map(|x| Func::Exp.apply(x, 0.0));
    assert_eq!(ends, [0.0, 0.0, f32::INFINITY, f32::INFINITY]);
}

/// Lavapipe would cut each of these short if one thread did it in one dispatch.
#[test]
fn long_loops_reach_their_end() {
    let mut bench = Bench::new();
    let (x, values) = bench.random(&[5_000_011]);
    let mut results = vec![(bench.tape.sum(x, &[0]).unwrap(), vec![values.iter().sum()])];

    let classes = 70_001;
    let mut logits = vec![0.0; classes];
    logits[classes - 1] = (classes as f32 - 1.0).ln();
    let (logits, label) =
        (bench.given(&[1, classes], logits), bench.given(&[1, 1], vec![70_000.0]));
    let share = bench.given(&[1, 1], vec![1.0]);
    let gradient =
        bench.tape.push(Op::CrossEntropy, &[logits, label, share], vec![1, classes]).unwrap();
    let mut expected = vec![0.5 / 70_000.0; classes];
    expected[classes - 1] = -0.5;
    let scores = bench.tape.push(Op::Second, &[gradient], vec![1, 2]).unwrap();
    results.extend([(gradient, expected.clone()), (scores, vec![std::f32::consts::LN_2, 1.0])]);
    expected[classes - 1] = 0.5;
    results.push((bench.tape.softmax(RowFunc::Softmax, logits, 1).unwrap(), expected));

    let (ones, indexes) = (vec![1.0; 90_000], (0..90_000u32).map(|at| (at % 3) as f32).collect());
    let args = [bench.given(&[1, 90_000, 1], ones), bench.given(&[1, 90_000, 1], indexes)];
    let counts = bench.tape.push(Op::Scatter, &args, vec![1, 4, 1]).unwrap();
    results.push((counts, vec![30_000.0, 30_000.0, 30_000.0, 0.0]));
    bench.check(&results, 2e-4);
}

#[test]
fn lookups_wrap_once_and_give_nan_out_of_range() {
    let mut bench = Bench::new();
    let table = bench.given(&[3, 2], vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let indexes = bench.given(&[6], vec![2.0, -3.0, 3.0, -4.0, f32::NAN, 2.0]);
    let y = bench.tape.gather(table, 0, indexes).unwrap();
    let g = bench.given(&[6, 2], (1..=12u8).map(f32::from).collect());
    let sums = bench.tape.gradients(y, g, &[table]).unwrap()[0].unwrap();
    let rows = [&[5.0, 6.0, 1.0, 2.0][..], &[f32::NAN; 6], &[5.0, 6.0]].concat();
    bench.check(&[(y, rows), (sums, vec![3.0, 4.0, 0.0, 0.0, 12.0, 14.0])], 0.0);
}

#[test]
fn a_masked_softmax_gives_zeros_only_for_a_row_that_is_all_masked() {
    for len in [2, 3000] {
        let mut bench = Bench::new();
        let rows = |firsts: [f32; 3], rest: [f32; 3]| -> Vec<f32> {
            (0..3 * len).map(|at| [firsts, rest][usize::from(at % len > 0)][at / len]).collect()
        };
        let masked = f32::NEG_INFINITY;
        let x = bench.given(&[3, len], rows([masked, 7.0, f32::NAN], [masked; 3]));
        let y = bench.tape.softmax(RowFunc::MaskedSoftmax, x, 1).unwrap();
        let g = bench.given(&[3, len], rows([1.0; 3], [2.0; 3]));
        let slopes = bench.tape.gradients(y, g, &[x]).unwrap()[0].unwrap();
        let slopes = bench.tape.slice(slopes, 0, 0, 2).unwrap();
        let expected = rows([0.0, 1.0, f32::NAN], [0.0, 0.0, f32::NAN]);
        bench.check(&[(y, expected), (slopes, vec![0.0; 2 * len])], 1e-6);
    }
}

#[test]
fn a_softmax_that_is_all_masked_and_then_dropped_has_no_gradient() {
    let mut bench = Bench::new();
    let x =
        bench.given(&[2, 2], vec![f32::NEG_INFINITY, f32::NEG_INFINITY, f32::NEG_INFINITY, 7.0]);
    let y = bench.tape.push(Op::Rows(RowFunc::Softmax), &[x], vec![2, 2]).unwrap();
    let g = bench.given(&[2, 2], vec![0.0, 0.0, 1.0, 2.0]);
    let slopes = bench.tape.gradients(y, g, &[x]).unwrap()[0].unwrap();
    bench.check(&[(y, vec![f32::NAN, f32::NAN, 0.0, 1.0]), (slopes, vec![0.0; 4])], 1e-6);
}
