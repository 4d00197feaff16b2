//! What a client sends.

use flatbuffers::FlatBufferBuilder;

use super::offer::read_kind;
use super::{REPORT_OVERHEAD, body, fb, finish, verify};
use crate::batch::{Kind, Nonce, SealedSeed};
use crate::evaluation::DedupTag;
use crate::secagg::{Advert, Reveal, RevealedShare, SealedShare, Shares, Step};
use crate::{BatchId, Code, Digest, Refusal, Ticket};

const STEPS: [Step; 4] = [Step::Advertise, Step::Share, Step::Upload, Step::Unmask];

#[derive(PartialEq, Eq)]
pub enum Request<'a> {
    /// Asks for a place in the round. A client that has one repeats this to keep it.
    CheckIn {
        schema: Option<&'a str>,
        /// As in [`Self::Offer`]. Only a task with a helper reads these two.
        origin: Option<&'a str>,
        reported: Option<BatchId>,
    },
    /// The same, for a place among those who score `version`, or one that the aggregator chooses.
    Evaluate {
        schema: Option<&'a str>,
        version: Option<u32>,
        dedup_tag: Option<DedupTag>,
    },
    /// The same, for a place among those who report in the open window.
    Report {
        schema: Option<&'a str>,
        dedup_tag: Option<DedupTag>,
    },
    /// Joins the open cohort, having trained on `version`.
    Advertise {
        version: u32,
        advert: Box<Advert>,
    },
    Share(Shares),
    Upload(&'a [u8]),
    Unmask(Reveal),
    /// Waits for the answer to a step.
    Poll(Step),
    /// Spares the others the wait for a client that will not be back.
    Leave {
        /// Whether that is because its training reached NaN or infinity.
        diverged: bool,
    },
    /// Asks for a batch that takes work on `version`, which for statistics is a window.
    Offer {
        /// The server's, as [`origin`](crate::batch::origin) gives it.
        origin: &'a str,
        kind: Kind,
        version: u32,
        /// The digest of the plan that the client worked to.
        plan: Digest,
        /// A batch that has this device's update already, so the client waits for the next.
        reported: Option<BatchId>,
        dedup_tag: Option<DedupTag>,
    },
    /// One report to a batch.
    Submit {
        nonce: Nonce,
        sealed: SealedSeed,
        masked: &'a [u8],
        dedup_tag: Option<DedupTag>,
    },
}

impl<'a> Request<'a> {
    /// The last part of the path to which this is posted.
    pub fn route(&self) -> &'static str {
        match self {
            Self::CheckIn { .. } => "check-in",
            Self::Evaluate { .. } => "evaluate",
            Self::Report { .. } => "report",
            Self::Advertise { .. } => "advertise",
            Self::Share(_) => "share",
            Self::Upload(_) => "upload",
            Self::Unmask(_) => "unmask",
            Self::Poll(_) => "poll",
            Self::Leave { .. } => "leave",
            Self::Offer { .. } => "offer",
            Self::Submit { .. } => "reports",
        }
    }

    pub fn encode(&self, ticket: &Ticket) -> Vec<u8> {
        let payload = match self {
            Self::Upload(masked) | Self::Submit { masked, .. } => masked.len(),
            _ => 0,
        };
        let b = &mut FlatBufferBuilder::with_capacity(payload + REPORT_OVERHEAD);
        let body = match self {
            &Self::CheckIn { schema, origin, reported } => {
                let [schema, origin] = [schema, origin].map(|text| Some(b.create_string(text?)));
                let reported = reported.map(|batch| fb::BatchId(batch.0));
                body!(b, CheckIn, fb::CheckInArgs { schema, origin, reported: reported.as_ref() })
            }
            &Self::Evaluate { schema, version, dedup_tag } => {
                let dedup_tag = dedup_tag.map(write_dedup_tag);
                let schema = schema.map(|text| b.create_string(text));
                body!(b, Evaluate, fb::EvaluateArgs { schema, version, mark: dedup_tag.as_ref() })
            }
            &Self::Report { schema, dedup_tag } => {
                let (schema, dedup_tag) =
                    (schema.map(|text| b.create_string(text)), dedup_tag.map(write_dedup_tag));
                body!(b, Report, fb::ReportArgs { schema, mark: dedup_tag.as_ref() })
            }
            Self::Advertise { version, advert } => {
                let (keys, commitment) = (&advert.keys.into(), &advert.commitment.into());
                let args = fb::AdvertiseArgs {
                    version: *version,
                    keys: Some(keys),
                    commitment: Some(commitment),
                    revision: advert.revision,
                };
                body!(b, Advertise, args)
            }
            Self::Share(shares) => {
                let sealed = Some(b.create_vector_from_iter(shares.sealed.iter().map(|share| {
                    fb::SealedShare::new(
                        &share.ciphertext,
                        &share.seed_hash.into(),
                        &share.key_hash.into(),
                    )
                })));
                let own_seed_hash = Some(&shares.own_seed_hash.into());
                body!(b, Share, fb::ShareArgs { sealed, own_seed_hash })
            }
            Self::Upload(masked) => {
                body!(b, Upload, fb::UploadArgs { masked: Some(b.create_vector(masked)) })
            }
            Self::Unmask(reveal) => {
                let shares =
                    reveal.iter().map(|share| fb::RevealedShare::new(share.owner, &share.value));
                body!(b, Unmask, fb::UnmaskArgs { shares: Some(b.create_vector_from_iter(shares)) })
            }
            Self::Poll(step) => body!(b, Poll, fb::PollArgs { step: fb::Step(*step as u8) }),
            &Self::Leave { diverged } => body!(b, Leave, fb::LeaveArgs { diverged }),
            &Self::Offer { origin, kind, version, plan, reported, dedup_tag } => {
                let reported = reported.map(|batch| fb::BatchId(batch.0));
                let mark = dedup_tag.map(write_dedup_tag);
                let args = fb::OfferArgs {
                    origin: Some(b.create_string(origin)),
                    kind: fb::Kind(kind as u8),
                    version,
                    plan: Some(&plan.into()),
                    reported: reported.as_ref(),
                    mark: mark.as_ref(),
                };
                body!(b, Offer, args)
            }
            &Self::Submit { nonce, sealed, masked, dedup_tag } => {
                let mark = dedup_tag.map(write_dedup_tag);
                let args = fb::SubmitArgs {
                    nonce: Some(&fb::Nonce(nonce.0)),
                    sealed: Some(&fb::SealedSeed(sealed.0)),
                    masked: Some(b.create_vector(masked)),
                    mark: mark.as_ref(),
                };
                body!(b, Submit, args)
            }
        };
        finish(&ticket.0, b, body)
    }

    /// The ticket with which a body begins, and the rest.
    pub fn split_ticket(bytes: &[u8]) -> Result<(Ticket, &[u8]), Refusal> {
        let (ticket, message) = (bytes.split_first_chunk())
            .ok_or_else(|| Code::Malformed.because("the request is too short to hold a ticket"))?;
        Ok((Ticket(*ticket), message))
    }

    pub fn decode(bytes: &'a [u8]) -> Result<(Ticket, Self), Refusal> {
        let (ticket, message) = Self::split_ticket(bytes)?;
        let message = verify(message, fb::Message::protocol)?;
        let request = if let Some(check_in) = message.body_as_check_in() {
            Self::CheckIn {
                schema: check_in.schema(),
                origin: check_in.origin(),
                reported: check_in.reported().map(|batch| BatchId(batch.0)),
            }
        } else if let Some(evaluate) = message.body_as_evaluate() {
            Self::Evaluate {
                schema: evaluate.schema(),
                version: evaluate.version(),
                dedup_tag: evaluate.mark().map(read_dedup_tag),
            }
        } else if let Some(report) = message.body_as_report() {
            Self::Report { schema: report.schema(), dedup_tag: report.mark().map(read_dedup_tag) }
        } else if let Some(advertise) = message.body_as_advertise() {
            let advert = Advert {
                keys: advertise.keys().try_into()?,
                commitment: advertise.commitment().into(),
                revision: advertise.revision(),
            };
            Self::Advertise { version: advertise.version(), advert: Box::new(advert) }
        } else if let Some(share) = message.body_as_share() {
            let sealed = share.sealed().iter().map(|sealed| SealedShare {
                ciphertext: sealed.ciphertext().into(),
                seed_hash: sealed.seed_hash().into(),
                key_hash: sealed.key_hash().into(),
            });
            Self::Share(Shares {
                sealed: sealed.collect(),
                own_seed_hash: share.own_seed_hash().into(),
            })
        } else if let Some(upload) = message.body_as_upload() {
            Self::Upload(upload.masked().bytes())
        } else if let Some(unmask) = message.body_as_unmask() {
            let shares = unmask.shares().iter();
            Self::Unmask(
                shares
                    .map(|s| RevealedShare { owner: s.owner(), value: s.value().into() })
                    .collect(),
            )
        } else if let Some(poll) = message.body_as_poll() {
            let step = STEPS.get(usize::from(poll.step().0));
            Self::Poll(
                *step.ok_or_else(|| Code::Malformed.because("the poll names no known step"))?,
            )
        } else if let Some(leave) = message.body_as_leave() {
            Self::Leave { diverged: leave.diverged() }
        } else if let Some(offer) = message.body_as_offer() {
            Self::Offer {
                origin: offer.origin(),
                kind: read_kind(offer.kind())?,
                version: offer.version(),
                plan: offer.plan().into(),
                reported: offer.reported().map(|batch| BatchId(batch.0)),
                dedup_tag: offer.mark().map(read_dedup_tag),
            }
        } else if let Some(report) = message.body_as_submit() {
            Self::Submit {
                nonce: Nonce(report.nonce().0),
                sealed: SealedSeed(report.sealed().0),
                masked: report.masked().bytes(),
                dedup_tag: report.mark().map(read_dedup_tag),
            }
        } else {
            return Err(Code::Malformed.because("the message is not a known request"));
        };
        Ok((ticket, request))
    }
}

fn write_dedup_tag(dedup_tag: DedupTag) -> fb::Mark {
    fb::Mark::new(dedup_tag.version, &dedup_tag.digest.into())
}

fn read_dedup_tag(dedup_tag: &fb::Mark) -> DedupTag {
    DedupTag { version: dedup_tag.version(), digest: dedup_tag.digest().into() }
}
