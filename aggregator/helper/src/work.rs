//! The helper's heavy work, on all cores: opening seeds, drawing noise and summing masks.
//!
//! Rayon takes up another caller's work only when it has none, so a long list goes in slices.

use covey_shared::batch::{BatchKey, Part, Terms};
use covey_shared::privacy::DiscreteGaussian;
use covey_shared::secagg::{Kernels, Mask};
use covey_shared::vector::{Layout, Vector};
use covey_shared::{Code, Digest, Refusal};
use rayon::prelude::*;

use crate::metrics::{METRICS, timed};

const PARTS_A_SLICE: usize = 2048;
const KEYSTREAM_A_SLICE: usize = 1 << 30;
const DRAWS_A_THREAD: usize = 1 << 14;

/// Reports that may be released together, if they all open.
pub struct List {
    parts: Vec<Part>,
    /// The same in whatever order they came.
    pub digest: Digest,
}

impl List {
    pub fn new(mut parts: Vec<Part>, terms: &Terms) -> Result<Self, Refusal> {
        let (least, most) = (terms.min_reports as usize, terms.max_reports as usize);
        if !(least..=most).contains(&parts.len()) {
            return Err(Code::Conflict.because(format!(
                "the batch's terms ask for {least} to {most} reports, and the list has {}",
                parts.len()
            )));
        }
        parts.sort_unstable_by_key(|part| part.nonce);
        if let Some([twice, _]) = parts.array_windows().find(|[a, b]| a.nonce == b.nonce) {
            return Err(
                Code::Conflict.because(format!("the list has the nonce {} twice", twice.nonce))
            );
        }
        let hashes = Vec::from_iter(parts.iter().map(|part| Digest::of(&part.to_bytes()).0));
        Ok(Self { digest: Digest::of_parts("covey list", &[hashes.as_flattened()]), parts })
    }

    pub fn len(&self) -> usize {
        self.parts.len()
    }

    /// Fresh noise less every mask, as it is sent.
    pub fn answer(&self, key: &BatchKey, terms: &Terms) -> Result<Vec<u8>, Refusal> {
        let mut masks = Vec::with_capacity(self.len());
        for (part, mask) in self.parts.iter().zip(open(key, terms, &self.parts)) {
            let problem = || format!("the report with the nonce {} does not open", part.nonce);
            masks.push(mask.ok_or_else(|| Code::Conflict.because(problem()))?.inverse());
        }
        let mut sum = noise(terms);
        add_masks(&mut sum, &masks);
        Ok(sum.into_bytes())
    }
}

/// Each part's mask, if it opens.
pub fn open(key: &BatchKey, terms: &Terms, parts: &[Part]) -> impl Iterator<Item = Option<Mask>> {
    let (digest, layout) = (terms.digest(), terms.layout);
    parts.chunks(PARTS_A_SLICE).flat_map(move |slice| {
        let open = |part| timed(&METRICS.opening, || key.open(digest, layout, part));
        slice.par_iter().map(open).collect::<Vec<_>>()
    })
}

fn noise(&Terms { layout, sigma, .. }: &Terms) -> Vector {
    if sigma == 0 {
        return Vector::zeros(layout);
    }
    let gaussian = DiscreteGaussian::new(sigma).expect("the terms were validated");
    let draw = |values, totals| {
        timed(&METRICS.noise, || gaussian.vector(Layout { values, totals, ..layout }))
    };
    let starts = (0..layout.values).into_par_iter().step_by(DRAWS_A_THREAD);
    let runs: Vec<_> =
        starts.map(|start| draw(DRAWS_A_THREAD.min(layout.values - start), 0)).collect();
    let totals = zeroize::Zeroizing::new(Vec::from_iter(draw(0, layout.totals).totals()));
    timed(&METRICS.noise, || Vector::new(layout, runs.iter().flat_map(Vector::values), &totals))
}

fn add_masks(sum: &mut Vector, masks: &[Mask]) {
    let bytes = sum.layout().bytes();
    for slice in masks.chunks(KEYSTREAM_A_SLICE.div_ceil(bytes)) {
        Kernels::best().apply_masks_with(sum, slice, |range| timed(&METRICS.masks, range));
    }
    METRICS.keystream_bytes.inc_by(masks.len() as u64 * bytes as u64);
}
