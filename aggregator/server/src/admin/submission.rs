//! The files and settings that a request brings for a task. Their paths are only labels here: the
//! server reads nothing but the request and its own store.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use covey_engine::Graph;
use covey_shared::task::Task;
use covey_shared::{Digest, Refusal, weights};
use covey_store::{Fingerprint, Proposal, Provenance, Setup, Store};
use serde_json::{Map, Value};

use super::compute;
use crate::task_file::test_set::TestSet;
use crate::task_file::{ModelFiles, TaskFile, check_statistics, parse_task, propose_statistics};

/// What is left out stays as the task has it.
#[derive(Default)]
pub struct Submission {
    pub task: Option<Bytes>,
    /// A JSON merge patch, applied after `task`.
    pub set: Map<String, Value>,
    pub model: Option<ModelFiles>,
    pub test: Option<TestSet>,
}

/// What a task has, as far as a submission does not replace it.
pub(super) struct Kept {
    settings: Task,
    /// The graph and the weights that its run began with.
    model: Option<(Bytes, Bytes)>,
    test: Option<TestSet>,
}

impl Submission {
    pub(super) async fn propose_for(
        self,
        store: &Store,
        setup: &Setup,
    ) -> Result<Proposal, Refusal> {
        let blob = async |digest| store.blob(setup.name(), digest).await;
        let mut kept = Kept { settings: setup.settings.clone(), model: None, test: None };
        if self.model.is_none() {
            kept.model = Some((
                blob(setup.first.graph).await?.bytes,
                blob(setup.first.weights).await?.bytes,
            ));
        }
        if let (None, Some(digest)) = (&self.test, setup.test) {
            kept.test = Some(TestSet(blob(digest).await?));
        }
        compute(|| self.propose(Some(kept))).await
    }

    /// Makes the checks of `covey check`.
    pub(super) fn propose(self, kept: Option<Kept>) -> Result<Proposal> {
        let written = self.task.as_deref().map(parse_task).transpose()?;
        let base = written.as_ref().or(kept.as_ref().map(|kept| &kept.settings));
        let task = base.context("send the task file as the part `task`")?.changed(&self.set)?;
        let (mut kept_model, mut kept_test) = (None, None);
        if let Some(Kept { settings, model, test }) = kept {
            let (old, new) = (&settings.name, &task.name);
            ensure!(old == new, "`name` is {new:?}, but the task is {old:?} and cannot be renamed");
            ensure!(
                settings.statistics.is_some() == task.statistics.is_some(),
                "a task keeps either its model or its [statistics]; use another `name`, or delete it"
            );
            kept_model = model.filter(|_| settings.model == task.model);
            kept_test = test.filter(|_| settings.test == task.test);
        }

        if task.statistics.is_some() {
            let has_files = self.model.is_some() || self.test.is_some();
            ensure!(!has_files, "a task with [statistics] has no model and no test set");
            check_statistics(&task)?;
            let sent = written.map(|written| Provenance::Sent(Fingerprint::without_model(written)));
            return Ok(propose_statistics(&task, sent.unwrap_or(Provenance::Other)));
        }
        let (graph, source) = match (&self.model, kept_model) {
            (Some(files), _) => {
                (files.graph_of(&task).context("`model`")?, Digest::of(&files.bytes))
            }
            (None, Some((graph_blob, first))) => {
                let graph = Graph::from_bytes(&graph_blob)?.thawed(&weights::from_bytes(&first))?;
                (graph, Digest::of(&graph_blob))
            }
            (None, None) => {
                bail!("the server reads no path: send {:?} as the part `model`", task.model)
            }
        };
        let test = match (&task.test.data, self.test.or(kept_test)) {
            (Some(path), None) => bail!(
                "the server reads no path: send {path:?} as the part `test`, or as `test_images` \
                 and `test_labels`"
            ),
            (None, Some(_)) => bail!("a test set was sent, but the task has no `test.data`"),
            (_, test) => test,
        };

        let file = TaskFile::new(task, graph, source, test)?;
        let fingerprint = written.map(|written| file.fingerprint(&written));
        let mut proposal = file.propose(fingerprint.map_or(Provenance::Other, Provenance::Sent));
        if self.model.is_none() {
            // These were said when the model came.
            proposal.warnings.retain(|warning| !file.graph.warnings().contains(warning));
        }
        Ok(proposal)
    }
}
