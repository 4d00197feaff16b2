//! The kernels that read and write a table by index.

use crate::Lookup;
use crate::elementwise::copy_run;

/// Calls `visit` for each run of values that share an index, with the run's length, its start
/// among the values, and its start in the table unless the index is out of range.
#[inline(always)]
fn for_each_run(
    &Lookup { outer, len, inner, count, strides }: &Lookup,
    indexes: &[f32],
    mut visit: impl FnMut(usize, usize, Option<usize>),
) {
    let run = if strides[2] == 0 { inner } else { 1 };
    for block in 0..outer {
        for entry in 0..count {
            for within in (0..inner).step_by(run) {
                let index = indexes[block * strides[0] + entry * strides[1] + within * strides[2]];
                let index = if index < 0.0 { index + len as f32 } else { index };
                let is_inside = (0.0..len as f32).contains(&index);
                let place = is_inside.then(|| (block * len + index as usize) * inner + within);
                visit(run, (block * count + entry) * inner + within, place);
            }
        }
    }
}

pub fn take(lookup: &Lookup, table: &[f32], indexes: &[f32], out: &mut [f32]) {
    for_each_run(lookup, indexes, |run, start, place| match place {
        Some(place) => copy_run(&table[place..][..run], &mut out[start..][..run]),
        None => out[start..][..run].fill(f32::NAN),
    });
}

/// With a `scale`, adds the scaled sums to what `out` holds.
pub fn scatter(lookup: &Lookup, a: &[f32], indexes: &[f32], scale: Option<f32>, out: &mut [f32]) {
    if scale.is_none() {
        out[..lookup.outer * lookup.len * lookup.inner].fill(0.0);
    }
    let scale = scale.unwrap_or(1.0);
    for_each_run(lookup, indexes, |run, start, place| {
        if let Some(place) = place {
            let pairs = out[place..][..run].iter_mut().zip(&a[start..]);
            pairs.for_each(|(to, value)| *to += scale * value);
        }
    });
}
