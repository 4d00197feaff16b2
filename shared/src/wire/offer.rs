//! The reply that offers a batch.

use flatbuffers::FlatBufferBuilder;

use super::encoding::{read_encoding, write_encoding};
use super::{Body, body, fb};
use crate::batch::{
    Accepts, BatchId, BatchPublicKey, HelperKey, Kind, Signature, SignedTerms, Terms,
};
use crate::vector::{Layout, Width};
use crate::{Code, Digest, Refusal};

pub(super) fn read_kind(kind: fb::Kind) -> Result<Kind, Refusal> {
    let known = [Kind::Training, Kind::Evaluation, Kind::Statistics].get(usize::from(kind.0));
    known.copied().ok_or_else(|| Code::Malformed.because("the kind of work is not a known one"))
}

pub(super) fn write_offer(
    b: &mut FlatBufferBuilder<'_>,
    SignedTerms { terms, key, signature }: &SignedTerms,
    accepts: &Accepts,
) -> Body {
    let args = fb::TermsArgs {
        protocol: terms.protocol,
        batch: Some(&fb::BatchId(terms.batch.0)),
        origin: Some(b.create_string(&terms.origin)),
        task: Some(b.create_string(&terms.task)),
        helper: Some(&fb::HelperKey(terms.helper.0)),
        bits: terms.layout.width.bits(),
        values: terms.layout.values as u32,
        totals: terms.layout.totals as u32,
        bound: terms.bound,
        sigma: terms.sigma,
        min_reports: terms.min_reports,
        max_reports: terms.max_reports,
        expiry: terms.expiry,
        binding: Some(&terms.binding.into()),
    };
    let plans = accepts.plans.iter().map(|plan| fb::Digest(plan.0));
    let args = fb::OfferedArgs {
        terms: Some(fb::Terms::create(b, &args)),
        key: Some(&fb::BatchKey(key.0)),
        signature: Some(&fb::Signature(signature.0)),
        kind: fb::Kind(accepts.kind as u8),
        encoding: accepts.encoding.map(|encoding| write_encoding(b, encoding)),
        newest: accepts.newest,
        plans: Some(b.create_vector_from_iter(plans)),
    };
    body!(b, Offered, args)
}

pub(super) fn read_offer(offer: fb::Offered<'_>) -> Result<(SignedTerms, Accepts), Refusal> {
    let terms = offer.terms();
    let width = Width::from_bits(terms.bits())
        .ok_or_else(|| Code::Malformed.because("the terms' lanes have no known width"))?;
    let terms = Terms {
        protocol: terms.protocol(),
        batch: BatchId(terms.batch().0),
        origin: terms.origin().into(),
        task: terms.task().into(),
        helper: HelperKey(terms.helper().0),
        layout: Layout { width, values: terms.values() as usize, totals: terms.totals() as usize },
        bound: terms.bound(),
        sigma: terms.sigma(),
        min_reports: terms.min_reports(),
        max_reports: terms.max_reports(),
        expiry: terms.expiry(),
        binding: terms.binding().into(),
    };
    terms.validate().map_err(|problem| Code::Malformed.because(problem))?;
    let accepts = Accepts {
        kind: read_kind(offer.kind())?,
        encoding: offer.encoding().map(read_encoding).transpose()?,
        newest: offer.newest(),
        plans: offer.plans().iter().map(|plan| Digest(plan.0)).collect(),
    };
    let (key, signature) = (BatchPublicKey(offer.key().0), Signature(offer.signature().0));
    Ok((SignedTerms { terms, key, signature }, accepts))
}
