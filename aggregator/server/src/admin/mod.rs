//! What an operator does to a task: makes it, changes it, starts it again and gives it weights.
//! The routes in `http/admin` and `covey serve` both come here.

mod earlier;
mod refusals;
pub mod replies;
mod submission;

use covey_engine::Graph;
use covey_model::state_dict::{self, Format, WeightsFile};
use covey_shared::data::Data;
use covey_shared::{Code, Refusal, weights};
use covey_store::{Blob, Notes, Proposal, Provenance, Setup, Store, StoreError};

pub use self::earlier::ServedFile;
use self::earlier::has_graph;
pub(crate) use self::refusals::{compute, refusal};
pub(crate) use self::submission::Submission;
use crate::settings::{Weakening, change_of_meaning, log_changes};
use crate::task_file::{ModelFiles, warnings};

/// Each failed attempt means that another node's succeeded.
const REGISTER_ATTEMPTS: u32 = 5;

pub(crate) async fn create(store: &Store, submission: Submission) -> Result<Proposal, Refusal> {
    let proposal = compute(|| submission.propose(None)).await?;
    let name = &proposal.task.name;
    if !store.create(&proposal).await? {
        return Err(Code::Conflict.because(format!(
            "there is a task named {name:?} already; use `covey task update` or `covey task restart`"
        )));
    }
    Ok(proposal)
}

/// Gives the warnings.
pub(crate) async fn update(
    store: &Store,
    setup: &Setup,
    submission: Submission,
    weakening: Weakening,
) -> Result<Vec<String>, Refusal> {
    let mut proposal = earlier::propose(store, setup, submission).await?;
    store.mend(&setup.stored, &proposal.blobs()).await.map_err(refusal)?;
    if !adds_up(setup, &proposal) {
        return Err(Code::Conflict.because(
            "this changes what clients sum, or the `window` or `max_records` of [statistics], and \
             a run keeps those; `covey task restart` begins a new run",
        ));
    }
    if !has_graph(store, setup, &proposal.graph).await? {
        return Err(Code::Conflict.because(
            "this changes the model, or which of its parameters are trained, and a run keeps both; \
             `covey task restart` begins a new run",
        ));
    }
    if proposal.manifest() != setup.first.tables {
        return Err(Code::Conflict.because(
            "this changes a table's name, `initializer`, `scale` or `seed`, and a run keeps those; \
             `covey task restart` begins a new run",
        ));
    }
    if proposal.weights.digest != setup.first.weights {
        proposal.warnings.push(
            "the file's weights are not those that the run began with, and were not used; \
             `covey model push` and `covey task restart` take weights"
                .into(),
        );
    }
    proposal.warnings.extend(warnings::of_change(&setup.settings, &proposal.task));
    proposal.warnings.extend(check_privacy(setup, &proposal, weakening)?);
    if let Err(key) = apply(store, setup, &proposal).await.map_err(refusal)? {
        return Err(Code::Conflict.because(format!(
            "with another `{key}` the model's inputs or outputs would mean something else than it \
             has learned; `covey task restart` begins a new run"
        )));
    }
    Ok(proposal.warnings)
}

/// Gives a warning if the proposal weakens the task's privacy and may.
fn check_privacy(
    setup: &Setup,
    proposal: &Proposal,
    weakening: Weakening,
) -> Result<Option<String>, Refusal> {
    let old = (&setup.settings, &*setup.stored.shape);
    let warning = weakening.check(old, (&proposal.task, &proposal.shape))?;
    Ok(warning.inspect(|warning| tracing::warn!(task = setup.name(), "{warning}")))
}

/// Gives a run new settings. The inner error is a key of `[data]` that it is too late to change.
async fn apply(
    store: &Store,
    setup: &Setup,
    proposal: &Proposal,
) -> Result<Result<(), String>, StoreError> {
    let (old, new) = (&setup.settings, &proposal.task);
    match change_of_meaning(&old.data, &new.data).filter(|_| new.statistics.is_none()) {
        None => store.update(setup, proposal).await?,
        Some(_) if store.redefine(setup, proposal).await? => {}
        Some(key) => return Ok(Err(key)),
    }
    log_changes(old, new);
    Ok(Ok(()))
}

/// Gives the warnings.
pub(crate) async fn restart(
    store: &Store,
    setup: &Setup,
    submission: Submission,
    weakening: Weakening,
) -> Result<Vec<String>, Refusal> {
    let mut proposal = submission.propose_for(store, setup).await?;
    proposal.warnings.extend(check_privacy(setup, &proposal, weakening)?);
    proposal.warnings.extend((setup.settings.has_graph() && !proposal.task.has_graph()).then(
        || {
            "the task now has no graph, so only Python clients can train it; to give a graph new \
         weights, use `covey model push`"
                .into()
        },
    ));
    store.restart(setup, &proposal).await.map_err(refusal)?;
    log_changes(&setup.settings, &proposal.task);
    Ok(proposal.warnings)
}

/// Gives the new version.
pub(crate) async fn push(
    store: &Store,
    setup: &Setup,
    model: ModelFiles,
    notes: Notes,
    if_version: Option<u32>,
) -> Result<u32, Refusal> {
    let graph_blob = graph_for_push(store, setup, &model).await?;
    let weights = compute(move || {
        let file = match Format::of_file(model.name.as_ref())? {
            Format::Onnx => WeightsFile::Onnx(model.onnx()?),
            Format::Safetensors => WeightsFile::Safetensors(&model.bytes),
        };
        let weights = state_dict::weights(file, &Graph::from_bytes(&graph_blob.bytes)?)?;
        Ok((Blob::new(weights::to_bytes(&weights)), model.data()))
    });
    let (weights, stated) = weights.await?;
    store.mend(&setup.stored, std::slice::from_ref(&setup.stored.data)).await.map_err(refusal)?;
    let known = store.data_of_weights(setup.name(), weights.digest).await?;
    check_meaning(setup, stated.into_iter().chain(known))?;
    let pushed = store.push(setup, weights, &notes, if_version).await;
    pushed.map_err(refusal)?.map_err(|latest| {
        Code::Conflict.because(format!(
            "the latest version is {latest}, and not the one that this push expects; nothing was done"
        ))
    })
}

/// The run's graph. If the blob store has lost it, a pushed ONNX file may bring it back.
async fn graph_for_push(store: &Store, setup: &Setup, model: &ModelFiles) -> Result<Blob, Refusal> {
    let read = || store.blob(setup.name(), setup.first.graph);
    let found = read().await;
    if let Err(StoreError::Lost(_)) = found {
        let submission = Submission { model: Some(model.clone()), ..Submission::default() };
        if let Ok(proposal) = submission.propose_for(store, setup).await {
            store.mend(&setup.stored, &[proposal.graph]).await.map_err(refusal)?;
            return Ok(read().await?);
        }
    }
    Ok(found?)
}

/// Refuses weights that are known to go with some `[data]`, but only with such as mean something
/// else than the run's. They may well come from another schema, whose name says nothing of them.
fn check_meaning(setup: &Setup, known: impl Iterator<Item = Data>) -> Result<(), Refusal> {
    let own = &setup.settings.data;
    let change = |data| change_of_meaning(&Data { schema: own.schema.clone(), ..data }, own);
    let keys: Option<Vec<String>> = known.map(change).collect();
    let Some(key) = keys.unwrap_or_default().pop() else { return Ok(()) };
    Err(Code::Conflict.because(format!(
        "these weights were trained with another `{key}` than this run has; publish their own \
         version, or begin a run from them with `covey task restart --set model=FILE.onnx`"
    )))
}

/// Creates a task from a file that `covey serve` was given, or gives the task the file's settings.
/// A file that the task has seen before changes nothing, so what was done through the API stays.
pub async fn register(
    store: &Store,
    proposal: &Proposal,
    weakening: Weakening,
) -> anyhow::Result<()> {
    let name = &proposal.task.name;
    let Provenance::Served(fingerprint) = &proposal.provenance else {
        anyhow::bail!("task {name:?} comes from no file");
    };
    for _ in 0..REGISTER_ATTEMPTS {
        let setup = store.setup(name).await?;
        if let Some(setup) = &setup {
            store.mend(&setup.stored, &proposal.blobs()).await?;
        }
        let result = match setup {
            None if store.create(proposal).await? => Ok(()),
            None => continue,
            Some(setup) if fingerprint.is(setup.served.as_ref()) => Ok(()),
            Some(setup) if fingerprint.is(setup.sent.as_ref()) => {
                store.remember(&setup, &proposal.provenance).await
            }
            Some(setup) => {
                anyhow::ensure!(
                    adds_up(&setup, proposal),
                    "the stored task {name:?} began with other [statistics]; serve without this \
                     file and use `covey task restart`, or change `name`"
                );
                anyhow::ensure!(
                    setup.first.weights == proposal.weights.digest
                        && setup.first.tables == proposal.manifest()
                        && has_graph(store, &setup, &proposal.graph).await?,
                    "the stored task {name:?} began with another model, or trains other parameters; \
                     serve without this file and use `covey task restart`, or change `name`"
                );
                check_privacy(&setup, proposal, weakening)?;
                match apply(store, &setup, proposal).await {
                    Ok(Err(key)) => anyhow::bail!(
                        "the stored task {name:?} has trained with another `{key}`; serve without \
                         this file and use `covey task restart`, or change `name`"
                    ),
                    applied => applied.map(drop),
                }
            }
        };
        if !matches!(result, Err(StoreError::Superseded)) {
            return Ok(result?);
        }
    }
    anyhow::bail!("task {name:?} keeps being changed by other nodes")
}

/// Whether the proposal's statistics, if there are any, add up with those of the run so far.
fn adds_up(setup: &Setup, proposal: &Proposal) -> bool {
    match (&setup.settings.statistics, &proposal.task.statistics) {
        (Some(old), Some(new)) => new.adds_to(old),
        (old, new) => old == new,
    }
}
