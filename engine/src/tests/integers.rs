//! Integers past what a float holds, against arithmetic in 128 bits.

use covey_kernels::integers::split;

use super::machine::Bench;
use crate::ir::{Id, IntFunc, Tape};

/// Those around each power of 2 at which a float or a word ends, and others of every size.
fn numbers() -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(5);
    let mut all = vec![0, 1, 2, 3, 10, 63, i64::MAX, (1 << 25) + 2, (1 << 25) + 6];
    for power in [20, 24, 31, 32, 53, 62] {
        all.extend([-1, 0, 1].map(|offset| (1 << power) + offset));
    }
    all.extend((0..20).map(|shift| random.i64(0..) >> (3 * shift)));
    let negated: Vec<i64> = all.iter().map(|value| -value).collect();
    [all, negated, vec![i64::MIN]].concat()
}

fn plain(func: IntFunc, a: i64, b: i64) -> Option<i64> {
    let (x, y) = (i128::from(a), i128::from(b));
    let wide = match func {
        IntFunc::Add => x + y,
        IntFunc::Sub => x - y,
        IntFunc::Mul => x * y,
        IntFunc::Div => x.checked_div(y)?,
        IntFunc::Rem => x.checked_rem(y)?,
        IntFunc::Mod => (x.checked_rem(y)? + y) % y,
        IntFunc::Pow if b < 0 => [0, x.pow((b & 1) as u32)][usize::from(x.abs() == 1)],
        IntFunc::Pow => {
            let high = a.wrapping_pow((b >> 32) as u32).wrapping_pow(1 << 16).wrapping_pow(1 << 16);
            high.wrapping_mul(a.wrapping_pow(b as u32)).into()
        }
        IntFunc::Max => x.max(y),
        IntFunc::Min => x.min(y),
        IntFunc::Compare => (x - y).signum(),
    };
    Some(wide as i64)
}

/// What each part of `x` must be. Only the first shows that there is no value.
fn parts(tape: &mut Tape, x: Id, expected: &[Option<i64>]) -> Vec<(Id, Vec<f32>)> {
    let count = if expected.contains(&None) { 1 } else { 3 };
    let part = |which: usize| {
        let values = expected.iter().map(|value| value.map_or(f32::NAN, |one| split(one)[which]));
        (tape.part(x, which).unwrap(), values.collect())
    };
    (0..count).map(part).collect()
}

#[test]
fn every_function_of_two_integers_is_exact() {
    use IntFunc::{Add, Compare, Div, Max, Min, Mod, Mul, Pow, Rem, Sub};
    let (mut bench, all, mut results) = (Bench::new(), numbers(), Vec::new());
    let small = [-(1 << 24), -4097, -1, 1, 4099, (1 << 24) - 1];
    let divisors: Vec<i64> = all.iter().copied().filter(|&value| value != 0).collect();
    for (left, right) in [(&all[..], &divisors[..]), (&all, &[0]), (&small, &small)] {
        let a = bench.tape.integers(left, &[left.len(), 1]).unwrap();
        let b = bench.tape.integers(right, &[right.len()]).unwrap();
        for func in [Add, Sub, Mul, Div, Rem, Mod, Pow, Max, Min, Compare] {
            let row = |&a: &i64| right.iter().map(move |&b| plain(func, a, b));
            let expected: Vec<_> = left.iter().flat_map(row).collect();
            let y = bench.tape.exact(func, a, b).unwrap();
            results.extend(parts(&mut bench.tape, y, &expected));
        }
    }
    bench.check(&results, 0.0);
}

#[test]
fn so_are_totals_along_an_axis() {
    let (mut bench, all, mut results) = (Bench::new(), &numbers()[1..91], Vec::new());
    let x = bench.tape.integers(all, &[3, 15, 2]).unwrap();
    for func in [IntFunc::Add, IntFunc::Mul, IntFunc::Max, IntFunc::Min] {
        let mut totals: Vec<_> = all.iter().copied().map(Some).collect();
        for at in (0..all.len()).filter(|at| at % 30 >= 2) {
            totals[at] = plain(func, totals[at - 2].unwrap(), all[at]);
        }
        let last: Vec<_> = totals.chunks(30).flat_map(|block| block[28..].to_vec()).collect();
        for (keeps_all, expected) in [(true, totals), (false, last)] {
            let y = bench.tape.exact_along(func, x, 1, keeps_all).unwrap();
            results.extend(parts(&mut bench.tape, y, &expected));
        }
    }
    bench.check(&results, 0.0);
}

#[test]
fn a_result_that_is_only_rounded_once_takes_one_call() {
    let mut tape = Tape::default();
    let ids = tape.integers(&[3, (1 << 24) - 1], &[2]).unwrap();
    let shifted = tape.exact_with(IntFunc::Add, ids, 1000).unwrap();
    assert!(tape.is_rounded(shifted));
    assert_eq!(crate::plan::compile(&tape, &[shifted], &[], &[]).unwrap().calls.len(), 1);
}
