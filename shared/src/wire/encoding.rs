//! An encoding, as a cohort's roster and a batch's offer carry it.

use flatbuffers::{FlatBufferBuilder, WIPOffset};

use super::fb;
use crate::encoding::{Capacity, Encoding, MAX_PARAMETERS, Sketch, Sparse};
use crate::privacy::{Mechanism, Noise};
use crate::{Code, Refusal};

pub(super) fn read_mechanism(central: bool, helper_noise: bool) -> Mechanism {
    match (central, helper_noise) {
        (false, _) => Mechanism::Distributed,
        (true, false) => Mechanism::Central,
        (true, true) => Mechanism::Helper,
    }
}

pub(super) fn write_encoding<'b>(
    b: &mut FlatBufferBuilder<'b>,
    encoding: Encoding,
) -> WIPOffset<fb::Encoding<'b>> {
    let sketch = encoding.sketch().map(|s| fb::Sketch::new(&s.seed, s.kept, s.statistics));
    let noise = encoding.noise().map(|Noise { mechanism, steps, variance, votes }| {
        fb::Noise::new(steps, variance, mechanism != Mechanism::Distributed, votes)
    });
    let sparse =
        encoding.sparse().map(|Sparse { seed, capacity: Capacity { clients, dims, keys } }| {
            fb::Sparse::new(&seed, clients, &dims, &keys)
        });
    let bounds =
        encoding.bounds().map(|[trained, statistics]| fb::Bounds::new(trained, statistics));
    let encoding = fb::EncodingArgs {
        bounds: bounds.as_ref(),
        diverged: encoding.counts_diverged(),
        helper_noise: encoding.noise().is_some_and(|noise| noise.mechanism == Mechanism::Helper),
        steps: encoding.has_steps(),
        bits: encoding.layout().width.bits(),
        range: encoding.range(),
        length: encoding.parameters() as u32,
        large: encoding.parameters() > MAX_PARAMETERS as usize,
        sketch: sketch.as_ref(),
        noise: noise.as_ref(),
        sparse: sparse.as_ref(),
    };
    fb::Encoding::create(b, &encoding)
}

pub(super) fn read_encoding(encoding: fb::Encoding<'_>) -> Result<Encoding, Refusal> {
    let sketch = (encoding.sketch()).map(|s| Sketch {
        seed: s.seed().into(),
        kept: s.kept(),
        statistics: s.statistics(),
    });
    let noise = encoding.noise().map(|noise| Noise {
        mechanism: read_mechanism(noise.central(), encoding.helper_noise()),
        steps: noise.steps(),
        variance: noise.variance(),
        votes: noise.votes(),
    });
    let sparse = encoding.sparse().map(|sparse| Sparse {
        seed: sparse.seed().into(),
        capacity: Capacity {
            clients: sparse.clients(),
            dims: sparse.dims().into(),
            keys: sparse.keys().into(),
        },
    });
    let bounds = encoding.bounds().map(|bounds| [bounds.trained(), bounds.statistics()]);
    Encoding::new(encoding.bits(), encoding.range(), encoding.length(), sketch)
        .filter(|_| encoding.large() || encoding.length() <= MAX_PARAMETERS)
        .and_then(|encoding| noise.map_or(Some(encoding), |noise| encoding.with_noise(noise)))
        .and_then(|encoding| sparse.map_or(Some(encoding), |sparse| encoding.with_tables(sparse)))
        .and_then(|encoding| bounds.map_or(Some(encoding), |bounds| encoding.with_bounds(bounds)))
        .and_then(|valid| if encoding.diverged() { valid.counting_diverged() } else { Some(valid) })
        .map(|valid| valid.with_steps(encoding.steps()))
        .ok_or_else(|| Code::Malformed.because("the sum's encoding is not a known one"))
}
