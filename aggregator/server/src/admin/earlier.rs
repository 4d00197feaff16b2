//! A run keeps its model as it was read when the run began. A later release may read the same file
//! in another way, or refuse it, and the task must go on all the same.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use covey_engine::Graph;
use covey_shared::{Digest, Refusal, weights};
use covey_store::{Blob, Fingerprint, Proposal, Provenance, Setup, Store};

use super::{Submission, compute};
use crate::task_file::test_set::TestSet;
use crate::task_file::{Definition, ModelFiles, parse_task, read_model_files, read_task};

/// As `propose_for`, but with the run's own graph if the model's file is the one that it began with.
pub(super) async fn propose(
    store: &Store,
    setup: &Setup,
    submission: Submission,
) -> Result<Proposal, Refusal> {
    let Submission { task, set, model, test } = &submission;
    let (test, files) = (test.as_ref().map(|test| TestSet(test.0.clone())), model.clone());
    let mut settings = Submission { task: task.clone(), set: set.clone(), model: None, test };
    let fresh = submission.propose_for(store, setup).await;
    let Some(files) = files else { return fresh };
    if let Ok(proposal) = &fresh
        && has_graph(store, setup, &proposal.graph).await?
    {
        return fresh;
    }
    let source = Digest::of(&files.bytes);
    if !began_with(store, setup, files).await.unwrap_or(false) {
        return fresh;
    }
    // The file may have moved, and a submission keeps the run's model only under its old path.
    let moved = settings.set.insert("model".into(), setup.settings.model.clone().into());
    let written = settings.task.as_deref().and_then(|task| parse_task(task).ok());
    let path = moved.and_then(|path| path.as_str().map(String::from));
    let path = path.or(written.map(|task| task.model));
    match settings.propose_for(store, setup).await {
        Ok(mut kept) if has_graph(store, setup, &kept.graph).await? => {
            kept.task.model = path.unwrap_or(kept.task.model);
            if let Provenance::Sent(fingerprint) = &mut kept.provenance {
                fingerprint.model = source;
            }
            kept.warnings.push(match fresh {
                Ok(_) => "this release would train the model's file in another way, and the run \
                          goes on as it began; to change that, give the task file to \
                          `covey task restart`"
                    .into(),
                Err(why) => format!("the run goes on as it began, but a new one is refused: {why}"),
            });
            Ok(kept)
        }
        Ok(_) => fresh,
        Err(error) => fresh.map_err(|_| error),
    }
}

/// The task remembers the hashes of its files. The values are compared too, since those of other
/// files are in no hash, and a restart may have brought another model.
async fn began_with(store: &Store, setup: &Setup, files: ModelFiles) -> Result<bool, Refusal> {
    let source = Digest::of(&files.bytes);
    let known = [&setup.served, &setup.sent].into_iter().flatten();
    let known: Vec<&Fingerprint> = known.filter(|file| file.model == source).collect();
    if known.is_empty() {
        return Ok(false);
    }
    let had_weights = known.iter().any(|file| file.weights == setup.first.weights);
    let graph_blob = store.blob(setup.name(), setup.first.graph).await?;
    let first = store.blob(setup.name(), setup.first.weights).await?;
    let task = setup.settings.clone();
    compute(move || {
        let Ok(fresh) = files.graph_of(&task) else { return Ok(had_weights) };
        let stored = Graph::from_bytes(&graph_blob.bytes)?;
        let state = stored.state(&weights::from_bytes(&first.bytes))?;
        let mut state: HashMap<_, _> =
            state.into_iter().map(|one| (one.name, one.values)).collect();
        for table in stored.tables() {
            state.remove(&table.name);
        }
        let own = fresh.state(fresh.initial_weights())?;
        let shared = Vec::from_iter(own.iter().filter(|one| state.contains_key(&one.name)));
        Ok((had_weights || !shared.is_empty())
            && shared.iter().all(|one| state[&one.name] == one.values))
    })
    .await
}

/// An argument of `covey serve`. A fault in it counts only once the stored task has been seen.
pub struct ServedFile {
    pub name: String,
    path: PathBuf,
    fresh: Result<Proposal>,
}

impl ServedFile {
    /// `has_data` tells whether there may be stored tasks.
    pub fn read(path: &Path, has_data: bool) -> Result<Self> {
        let (name, fresh) = match Definition::read(path).map(Definition::served) {
            Ok(proposal) => (proposal.task.name.clone(), Ok(proposal)),
            Err(error) => match read_task(path) {
                Ok((_, task)) if has_data => (task.name, Err(error)),
                _ => return Err(error),
            },
        };
        Ok(Self { name, path: path.into(), fresh })
    }

    /// What to register. `None` if the stored task has had this very file.
    pub async fn proposal(self, store: &Store) -> Result<Option<Proposal>> {
        let is_read_anew = |setup: &Setup| {
            let is_same = |fresh: &Proposal| fresh.graph.digest == setup.first.graph;
            setup.settings.statistics.is_none() && !self.fresh.as_ref().is_ok_and(is_same)
        };
        let setup = store.setup(&self.name).await?.filter(is_read_anew);
        let read = setup.and_then(|setup| Some((setup, self.submission().ok()?)));
        let Some((setup, (submission, written))) = read else { return self.fresh.map(Some) };
        let is_whole = submission.model.iter().all(|files| files.external.is_empty());
        if let Ok(mut proposal) = propose(store, &setup, submission).await
            && let Provenance::Sent(fingerprint) = proposal.provenance
            && has_graph(store, &setup, &proposal.graph).await?
        {
            proposal.provenance = Provenance::Served(fingerprint);
            return Ok(Some(proposal));
        }
        // The API has since given the task other settings or another model, and those stay.
        let is_known = |stored: &Fingerprint| {
            Fingerprint { weights: stored.weights, ..written.clone() }.is(Some(stored))
        };
        if is_whole && setup.served.as_ref().is_some_and(is_known) {
            if let Err(error) = self.fresh {
                tracing::warn!(task = self.name, "it goes on, but a new run is refused: {error:#}");
            }
            return Ok(None);
        }
        self.fresh.map(Some)
    }

    /// The files, and their fingerprint but for the weights.
    fn submission(&self) -> Result<(Submission, Fingerprint)> {
        let (bytes, task) = read_task(&self.path)?;
        let model = read_model_files(&self.path.with_file_name(&task.model))?;
        let test =
            task.test.data.as_ref().map(|data| TestSet::read(&self.path.with_file_name(data)));
        let test = test.transpose()?;
        let written = Fingerprint {
            model: Digest::of(&model.bytes),
            test: test.as_ref().map(|test| test.0.digest),
            ..Fingerprint::without_model(task)
        };
        let (task, model) = (Some(bytes.into()), Some(model));
        Ok((Submission { task, model, test, ..Submission::default() }, written))
    }
}

pub(super) async fn has_graph(store: &Store, setup: &Setup, graph: &Blob) -> Result<bool, Refusal> {
    if setup.first.graph == graph.digest {
        return Ok(true);
    }
    // A later release may write the same graph in other bytes.
    let (stored, graph) = (store.blob(setup.name(), setup.first.graph).await?, graph.clone());
    compute(move || Ok(Graph::from_bytes(&stored.bytes)?.to_bytes() == graph.bytes)).await
}
