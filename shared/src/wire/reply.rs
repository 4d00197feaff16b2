//! What the aggregator answers.

use std::time::Duration;

use flatbuffers::{FlatBufferBuilder, WIPOffset};

use super::encoding::{read_encoding, read_mechanism, write_encoding};
use super::offer::{read_offer, write_offer};
use super::{Body, body, fb, finish, verify};
use crate::batch::{Accepts, HelperKey, SignedTerms};
use crate::encoding::Encoding;
use crate::evaluation::{Limits, Scoring};
use crate::ids::doubles;
use crate::policy::{CohortSizes, Offer};
use crate::privacy::{DpGuarantee, Mechanism};
use crate::secagg::{Delivery, Peer, Roster, Sizing};
use crate::staleness::VersionWindow;
use crate::statistics::{StatisticsPlan, Strings};
use crate::training::{Loss, Training};
use crate::{Code, CohortId, Digest, ModelInfo, Refusal};

/// Where to find a version, and how its run trains if the server has said so.
pub type Described = (ModelInfo, Option<Box<Training>>);

impl ModelInfo {
    /// The bytes of a [`Reply::Model`], without the code for other replies, which a page would download.
    pub fn encode(&self, training: Option<&Training>) -> Vec<u8> {
        let b = &mut FlatBufferBuilder::new();
        let body = (fb::Body::ModelInfo, write_model(b, self, training).as_union_value());
        finish(&[], b, body)
    }

    /// Likewise the other way. Any other reply gives `None`.
    pub fn decode(bytes: &[u8]) -> Result<Option<Described>, Refusal> {
        Ok(verify(bytes, fb::ModelMessage::protocol)?.body_as_model_info().map(read_described))
    }
}

/// What an admitted client is to train or score, and how.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub model: ModelInfo,
    pub training: Training,
    pub max_weight: Option<u32>,
    /// How often to check in again while training, to keep the place.
    pub heartbeat: Duration,
    /// In a plan for evaluation.
    pub scoring: Option<Scoring>,
    pub privacy: Option<DpGuarantee>,
    pub sizes: Option<CohortSizes>,
    /// With one, the client reports to a batch.
    pub helper: Option<HelperKey>,
}

impl Plan {
    /// The hash of all that is sent but the heartbeat, which a batch's terms bind.
    pub fn digest(&self) -> Digest {
        let Self { model, training, max_weight, heartbeat: _, scoring, privacy, sizes, helper } =
            self;
        let ModelInfo { version, graph, weights: _, data, quantized, tables: _ } = *model;
        Digest::of_parts(
            "covey plan",
            &[
                &doubles(Some([version.into(), quantized.into()])),
                &graph.0,
                &model.content().0,
                &data.0,
                &training.digest().0,
                &doubles(max_weight.map(|weight| [weight.into()])),
                &scoring.map_or(Vec::new(), Scoring::to_bytes),
                &doubles(privacy.map(DpGuarantee::numbers)),
                &doubles(sizes.map(CohortSizes::numbers)),
                helper.as_ref().map_or(&[], |key| &key.0),
            ],
        )
    }

    /// The client says what work it came for, since a server could dress up a plan as another.
    pub fn offer(&self, is_evaluation: bool) -> Offer {
        Offer {
            helper: self.helper,
            privacy: self.privacy,
            sizes: self.sizes,
            is_evaluation,
            // A tally holds no keys.
            has_tables: self.model.tables.is_some() && !is_evaluation,
            ..Offer::default()
        }
    }
}

/// How a cohort ended, for one of its clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// `counted` says whether this client's update is in `version`.
    Committed {
        version: u32,
        counted: bool,
    },
    Aborted {
        cause: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// With how the version's run trains, which the first release did not say.
    Model(ModelInfo, Option<Box<Training>>),
    Plan(Box<Plan>),
    Survey(Box<StatisticsPlan>),
    ComeBack(Duration),
    /// The same, from the queue of a task with `[privacy]`.
    Queued(Duration, DpGuarantee),
    /// The task takes no clients, for a reason such as `task-ended`.
    Closed {
        reason: String,
        version: u32,
    },
    /// `joined` counts the clients that were waiting when this one joined, itself included.
    Joined {
        cohort: CohortId,
        joined: u32,
        needed: u32,
    },
    Accepted,
    /// Poll again. The cohort has `joined` clients, and seals at `needed`.
    Pending {
        joined: u32,
        needed: u32,
    },
    /// An update has an encoding, and so has a report with noise. Else the plan says what is summed.
    Roster(Roster, Option<Encoding>),
    Inbox(Vec<Delivery>),
    Dropouts(Vec<u32>),
    Outcome(Outcome),
    /// The open batch. Nothing in it has been checked but its form.
    Offer(Box<SignedTerms>, Accepts),
}

fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}

impl Reply {
    pub fn encode(&self) -> Vec<u8> {
        let b = &mut FlatBufferBuilder::new();
        let body = match self {
            Self::Model(model, training) => return model.encode(training.as_deref()),
            Self::Plan(plan) => write_plan(b, plan),
            Self::Survey(plan) => write_statistics_plan(b, plan),
            Self::ComeBack(after) => {
                body!(
                    b,
                    ComeBack,
                    fb::ComeBackArgs { after_ms: millis(*after), ..Default::default() }
                )
            }
            &Self::Queued(after, guarantee) => {
                let privacy = Some(&write_guarantee(guarantee));
                let helper_noise = is_helpers(Some(guarantee));
                body!(
                    b,
                    ComeBack,
                    fb::ComeBackArgs { after_ms: millis(after), privacy, helper_noise }
                )
            }
            Self::Closed { reason, version } => {
                body!(
                    b,
                    Closed,
                    fb::ClosedArgs { reason: Some(b.create_string(reason)), version: *version }
                )
            }
            &Self::Joined { cohort, joined, needed } => {
                let cohort = Some(&fb::CohortId::new(&cohort.0));
                body!(b, Joined, fb::JoinedArgs { cohort, joined, needed })
            }
            Self::Accepted => body!(b, Accepted, fb::AcceptedArgs {}),
            &Self::Pending { joined, needed } => {
                body!(b, Pending, fb::PendingArgs { joined, needed })
            }
            Self::Roster(roster, encoding) => write_roster(b, roster, *encoding),
            Self::Offer(signed, accepts) => write_offer(b, signed, accepts),
            Self::Inbox(inbox) => {
                let deliveries =
                    inbox.iter().map(|each| fb::Delivery::new(each.sender, &each.ciphertext));
                body!(
                    b,
                    Inbox,
                    fb::InboxArgs { deliveries: Some(b.create_vector_from_iter(deliveries)) }
                )
            }
            Self::Dropouts(ids) => {
                body!(b, Dropouts, fb::DropoutsArgs { ids: Some(b.create_vector(ids)) })
            }
            &Self::Outcome(Outcome::Committed { version, counted }) => {
                body!(b, Committed, fb::CommittedArgs { version, counted })
            }
            Self::Outcome(Outcome::Aborted { cause }) => {
                body!(b, Aborted, fb::AbortedArgs { cause: Some(b.create_string(cause)) })
            }
        };
        finish(&[], b, body)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let message = verify(bytes, fb::ReplyMessage::protocol)?;
        Ok(if let Some((info, training)) = message.body_as_model_info().map(read_described) {
            Self::Model(info, training)
        } else if let Some(plan) = message.body_as_plan() {
            Self::Plan(Box::new(read_plan(plan)?))
        } else if let Some(plan) = message.body_as_survey() {
            Self::Survey(Box::new(read_statistics_plan(plan)?))
        } else if let Some(come_back) = message.body_as_come_back() {
            let after = Duration::from_millis(come_back.after_ms().into());
            let guarantee = read_guarantee(come_back.privacy(), come_back.helper_noise())?;
            guarantee.map_or(Self::ComeBack(after), |guarantee| Self::Queued(after, guarantee))
        } else if let Some(closed) = message.body_as_closed() {
            Self::Closed { reason: closed.reason().into(), version: closed.version() }
        } else if let Some(joined) = message.body_as_joined() {
            let cohort = CohortId(joined.cohort().bytes().into());
            Self::Joined { cohort, joined: joined.joined(), needed: joined.needed() }
        } else if message.body_as_accepted().is_some() {
            Self::Accepted
        } else if let Some(pending) = message.body_as_pending() {
            Self::Pending { joined: pending.joined(), needed: pending.needed() }
        } else if let Some(roster) = message.body_as_roster() {
            read_roster(roster)?
        } else if let Some(offer) = message.body_as_offered() {
            let (signed, accepts) = read_offer(offer)?;
            Self::Offer(Box::new(signed), accepts)
        } else if let Some(inbox) = message.body_as_inbox() {
            let deliveries = inbox.deliveries().iter();
            Self::Inbox(
                deliveries
                    .map(|d| Delivery { sender: d.sender(), ciphertext: d.ciphertext().into() })
                    .collect(),
            )
        } else if let Some(dropouts) = message.body_as_dropouts() {
            Self::Dropouts(dropouts.ids().iter().collect())
        } else if let Some(committed) = message.body_as_committed() {
            Self::Outcome(Outcome::Committed {
                version: committed.version(),
                counted: committed.counted(),
            })
        } else if let Some(aborted) = message.body_as_aborted() {
            Self::Outcome(Outcome::Aborted { cause: aborted.cause().into() })
        } else {
            return Err(Code::Malformed.because("the message is not a known reply"));
        })
    }
}

fn write_model<'b>(
    b: &mut FlatBufferBuilder<'b>,
    model: &ModelInfo,
    training: Option<&Training>,
) -> WIPOffset<fb::ModelInfo<'b>> {
    let training = training.map(|training| write_training(b, training));
    let tables = model.tables.map(fb::Digest::from);
    let args = fb::ModelInfoArgs {
        version: model.version,
        graph: Some(&model.graph.into()),
        weights: Some(&model.weights.into()),
        data: Some(&model.data.into()),
        quantized: model.quantized,
        tables: tables.as_ref(),
        training,
    };
    fb::ModelInfo::create(b, &args)
}

fn read_described(model: fb::ModelInfo<'_>) -> Described {
    (read_model(model), model.training().map(read_training).map(Box::new))
}

fn read_model(model: fb::ModelInfo<'_>) -> ModelInfo {
    ModelInfo {
        version: model.version(),
        graph: model.graph().into(),
        weights: model.weights().into(),
        data: model.data().into(),
        quantized: model.quantized(),
        tables: model.tables().map(Digest::from),
    }
}

fn write_training<'b>(
    b: &mut FlatBufferBuilder<'b>,
    training: &Training,
) -> WIPOffset<fb::Training<'b>> {
    let (Loss::Named(loss) | Loss::Output { output: loss }) = &training.loss;
    let args = fb::TrainingArgs {
        loss: Some(b.create_string(loss)),
        loss_in_graph: matches!(training.loss, Loss::Output { .. }),
        output: training.output.as_ref().map(|name| b.create_string(name)),
        ignore_label: training.ignore_label,
        optimizer: Some(b.create_string(&training.optimizer)),
        learning_rate: training.learning_rate,
        momentum: training.momentum,
        weight_decay: training.weight_decay,
        max_grad_norm: training.max_grad_norm,
        epochs: training.epochs,
        batch_size: training.batch_size,
        shuffle: training.shuffle,
        max_steps: training.max_steps,
        proximal: training.proximal,
        normalize_steps: training.normalize_steps,
    };
    fb::Training::create(b, &args)
}

fn write_plan(b: &mut FlatBufferBuilder<'_>, plan: &Plan) -> Body {
    let training = write_training(b, &plan.training);
    let privacy = plan.privacy.map(write_guarantee);
    let scoring = plan.scoring.map(|scoring| fb::Scoring::new(scoring.classes(), scoring.bins()));
    let limits = plan.scoring.and_then(Scoring::limits);
    let limits =
        limits.map(|own| fb::Limits::new(own.max_examples, own.loss_range[0], own.loss_range[1]));
    let (sizes, helper) =
        (plan.sizes.map(write_sizes), plan.helper.map(|key| fb::HelperKey(key.0)));
    let args = fb::PlanArgs {
        limits: limits.as_ref(),
        model: Some(write_model(b, &plan.model, None)),
        training: Some(training),
        max_weight: plan.max_weight,
        heartbeat_ms: millis(plan.heartbeat),
        scoring: scoring.as_ref(),
        privacy: privacy.as_ref(),
        sizes: sizes.as_ref(),
        helper: helper.as_ref(),
        helper_noise: is_helpers(plan.privacy),
    };
    body!(b, Plan, args)
}

fn write_sizes(CohortSizes { least, most, max_dropout }: CohortSizes) -> fb::CohortSizes {
    fb::CohortSizes::new(least, most, max_dropout)
}

fn read_sizes(sizes: &fb::CohortSizes) -> Result<CohortSizes, Refusal> {
    let (least, most, max_dropout) = (sizes.least(), sizes.most(), sizes.max_dropout());
    let is_possible = least <= most && (0.0..1.0).contains(&max_dropout);
    let impossible = || Code::Malformed.because("the plan's sizes of cohorts are not possible");
    is_possible.then_some(CohortSizes { least, most, max_dropout }).ok_or_else(impossible)
}

fn write_guarantee(
    DpGuarantee { mechanism, cost, delta, max_participations }: DpGuarantee,
) -> fb::Promise {
    fb::Promise::new(cost, delta, max_participations, mechanism != Mechanism::Distributed)
}

fn is_helpers(guarantee: Option<DpGuarantee>) -> bool {
    guarantee.is_some_and(|guarantee| guarantee.mechanism == Mechanism::Helper)
}

/// Only a batch has a helper to add noise, and it has no other noise that a client could rely on.
fn read_helper(
    key: Option<&fb::HelperKey>,
    privacy: Option<DpGuarantee>,
) -> Result<Option<HelperKey>, Refusal> {
    if privacy.is_some() && is_helpers(privacy) != key.is_some() {
        return Err(Code::Malformed.because("the plan's noise is not of its protocol"));
    }
    Ok(key.map(|key| HelperKey(key.0)))
}

fn read_guarantee(
    guarantee: Option<&fb::Promise>,
    helper_noise: bool,
) -> Result<Option<DpGuarantee>, Refusal> {
    let Some(guarantee) = guarantee else { return Ok(None) };
    let guarantee = DpGuarantee {
        mechanism: read_mechanism(guarantee.central(), helper_noise),
        cost: guarantee.cost(),
        delta: guarantee.delta(),
        max_participations: guarantee.max_participations(),
    };
    let impossible =
        || Code::Malformed.because("the plan's guarantee of privacy is not a possible one");
    guarantee.is_valid().then_some(Some(guarantee)).ok_or_else(impossible)
}

fn write_statistics_plan(b: &mut FlatBufferBuilder<'_>, plan: &StatisticsPlan) -> Body {
    let privacy = plan.privacy.map(write_guarantee);
    let (sizes, helper) =
        (plan.sizes.map(write_sizes), plan.helper.map(|key| fb::HelperKey(key.0)));
    let args = fb::SurveyArgs {
        window: plan.window,
        form: Some(b.create_string(&plan.query)),
        max_strings: plan.strings.capacity,
        max_string_bytes: plan.strings.bytes,
        heartbeat_ms: millis(plan.heartbeat),
        privacy: privacy.as_ref(),
        sizes: sizes.as_ref(),
        helper: helper.as_ref(),
        helper_noise: is_helpers(plan.privacy),
    };
    body!(b, Survey, args)
}

fn read_statistics_plan(plan: fb::Survey<'_>) -> Result<StatisticsPlan, Refusal> {
    let strings = Strings { capacity: plan.max_strings(), bytes: plan.max_string_bytes() };
    if !strings.is_valid() {
        return Err(
            Code::Malformed.because("the statistics plan has too large a capacity for strings")
        );
    }
    let privacy = read_guarantee(plan.privacy(), plan.helper_noise())?;
    Ok(StatisticsPlan {
        window: plan.window(),
        query: plan.form().into(),
        strings,
        heartbeat: Duration::from_millis(plan.heartbeat_ms().into()),
        privacy,
        sizes: plan.sizes().map(read_sizes).transpose()?,
        helper: read_helper(plan.helper(), privacy)?,
    })
}

fn read_training(training: fb::Training<'_>) -> Training {
    let loss = training.loss().into();
    Training {
        loss: if training.loss_in_graph() {
            Loss::Output { output: loss }
        } else {
            Loss::Named(loss)
        },
        output: training.output().map(String::from),
        ignore_label: training.ignore_label(),
        optimizer: training.optimizer().into(),
        learning_rate: training.learning_rate(),
        momentum: training.momentum(),
        weight_decay: training.weight_decay(),
        max_grad_norm: training.max_grad_norm(),
        epochs: training.epochs(),
        batch_size: training.batch_size(),
        shuffle: training.shuffle(),
        max_steps: training.max_steps(),
        proximal: training.proximal(),
        normalize_steps: training.normalize_steps(),
        freeze: Vec::new(),
        trainable: Vec::new(),
        local: Vec::new(),
    }
}

fn read_plan(plan: fb::Plan<'_>) -> Result<Plan, Refusal> {
    let privacy = read_guarantee(plan.privacy(), plan.helper_noise())?;
    let limits = plan.limits().map(|own| Limits {
        max_examples: own.max_examples(),
        loss_range: [own.least_loss(), own.most_loss()],
    });
    let scoring = plan.scoring().map(|scoring| {
        Scoring::new(scoring.classes(), scoring.bins())
            .and_then(|scoring| limits.map_or(Some(scoring), |limits| scoring.limited(limits)))
            // Limits may lower the bins, and a plan's digest must be of what was sent.
            .filter(|read| read.bins() == scoring.bins())
            .ok_or_else(|| Code::Malformed.because("the plan's scoring is not a known one"))
    });
    Ok(Plan {
        privacy,
        model: read_model(plan.model()),
        training: read_training(plan.training()),
        max_weight: plan.max_weight(),
        heartbeat: Duration::from_millis(plan.heartbeat_ms().into()),
        scoring: scoring.transpose()?,
        sizes: plan.sizes().map(read_sizes).transpose()?,
        helper: read_helper(plan.helper(), privacy)?,
    })
}

fn write_roster(
    b: &mut FlatBufferBuilder<'_>,
    roster: &Roster,
    encoding: Option<Encoding>,
) -> Body {
    let peers = roster.peers.iter().map(|peer| fb::Peer::new(peer.id, &peer.keys.into()));
    let window = roster.window.as_ref().map(|VersionWindow { newest, weights }| {
        let weights = b.create_vector_from_iter(weights.iter().map(|digest| fb::Digest(digest.0)));
        fb::Window::create(b, &fb::WindowArgs { newest: *newest, weights: Some(weights) })
    });
    let args = fb::RosterArgs {
        window,
        id: roster.id,
        clients: roster.sizing.clients(),
        neighbours: roster.sizing.neighbours(),
        threshold: roster.sizing.threshold(),
        dropouts: roster.sizing.dropouts(),
        peers: Some(b.create_vector_from_iter(peers)),
        encoding: encoding.map(|encoding| write_encoding(b, encoding)),
    };
    body!(b, Roster, args)
}

fn read_roster(roster: fb::Roster<'_>) -> Result<Reply, Refusal> {
    let sizing =
        Sizing::new(roster.clients(), roster.neighbours(), roster.threshold(), roster.dropouts())
            .ok_or_else(|| Code::Malformed.because("the roster's sizes describe no graph"))?;
    let encoding = roster.encoding().map(read_encoding).transpose()?;
    if encoding.and_then(Encoding::noise).is_some_and(|own| own.mechanism == Mechanism::Helper) {
        return Err(Code::Malformed.because("a cohort has no helper to add its noise"));
    }
    let peer = |peer: &fb::Peer| Ok(Peer { id: peer.id(), keys: peer.keys().try_into()? });
    let peers = roster.peers().iter().map(peer).collect::<Result<_, Refusal>>()?;
    let window = roster.window().map(|window| VersionWindow {
        newest: window.newest(),
        weights: window.weights().iter().map(|digest| Digest(digest.0)).collect(),
    });
    Ok(Reply::Roster(Roster { id: roster.id(), sizing, peers, window }, encoding))
}
