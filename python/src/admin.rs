//! The command line's client of the admin API. Replies cross as JSON, and calls hold no GIL.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use covey_aggregator::admin::{self, Change, Choice, Import, read_weights, safetensors_file};
use covey_aggregator::overrides::Overrides;
use covey_model::state_dict;
use covey_server::{Weakening, table};
use covey_store::Notes;
use futures_util::{TryFutureExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use serde::Serialize;

use crate::caller::block_on;
use crate::error::raise;

/// A version, a round and its run.
type Chosen = (Option<u32>, Option<u32>, Option<u32>);
/// Metrics and a note.
type Noted = (BTreeMap<String, f64>, Option<String>);
/// A task file, `KEY=VALUE` for each override, and whether privacy may get weaker.
type Changed = (Option<PathBuf>, Vec<String>, bool);

#[derive(FromPyObject)]
enum Weights {
    Safetensors(PyBackedBytes),
    File(PathBuf),
}

#[pyclass(frozen)]
pub struct Admin(Arc<admin::Admin>);

#[pymethods]
impl Admin {
    #[new]
    fn new(url: &str, token: &str, ca_cert: Option<PathBuf>) -> PyResult<Self> {
        Ok(Self(admin::Admin::new(url, token, ca_cert.as_deref()).map_err(failure)?.into()))
    }

    fn nodes(&self, py: Python) -> PyResult<String> {
        self.json(py, |admin| async move { admin.nodes().await })
    }

    fn openapi(&self, py: Python) -> PyResult<String> {
        self.json(py, |admin| async move { admin.openapi().await })
    }

    fn tasks(&self, py: Python) -> PyResult<String> {
        self.json(py, |admin| async move { admin.tasks().await })
    }

    fn create(&self, py: Python, changed: Changed) -> PyResult<String> {
        self.json(py, |admin| async move { admin.create(&change(changed)).await })
    }

    fn update(&self, py: Python, task: String, changed: Changed) -> PyResult<String> {
        self.json(py, |admin| async move { admin.update(&task, &change(changed)).await })
    }

    fn restart(&self, py: Python, task: String, changed: Changed) -> PyResult<String> {
        self.json(py, |admin| async move { admin.restart(&task, &change(changed)).await })
    }

    fn pause(&self, py: Python, task: String) -> PyResult<String> {
        self.json(py, |admin| async move { admin.pause(&task).await })
    }

    fn resume(&self, py: Python, task: String) -> PyResult<String> {
        self.json(py, |admin| async move { admin.resume(&task).await })
    }

    fn delete(&self, py: Python, task: String) -> PyResult<()> {
        self.call(py, |admin| async move { admin.delete(&task).await })
    }

    fn verify(&self, py: Python, task: String) -> PyResult<String> {
        self.json(py, |admin| async move { admin.verify(&task).await })
    }

    fn status(&self, py: Python, task: String, rounds: u32) -> PyResult<String> {
        self.json(py, |admin| async move { admin.status(&task, rounds).await })
    }

    fn status_after(&self, py: Python, task: String, run: u32, after: u32) -> PyResult<String> {
        self.json(py, |admin| async move { admin.status_after(&task, run, after).await })
    }

    fn whole_status(&self, py: Python, task: String) -> PyResult<String> {
        self.json(py, |admin| async move { admin.whole_status(&task).await })
    }

    fn records(
        &self,
        py: Python,
        task: String,
        run: Option<u32>,
        after: Option<u32>,
    ) -> PyResult<Vec<u8>> {
        self.call(py, |admin| async move {
            let pieces: Vec<Bytes> = admin.records(&task, run, after).await?.try_collect().await?;
            Ok(pieces.concat())
        })
    }

    fn evaluations(&self, py: Python, task: String, after: Option<u32>) -> PyResult<String> {
        self.json(py, |admin| async move { admin.evaluations(&task, after).await })
    }

    fn results(
        &self,
        py: Python,
        task: String,
        run: Option<u32>,
        after: Option<u32>,
    ) -> PyResult<String> {
        self.json(py, |admin| async move {
            admin.results(&task, run, after)?.try_collect::<Vec<_>>().await
        })
    }

    fn versions(&self, py: Python, task: String, run: Option<u32>) -> PyResult<String> {
        self.json(py, |admin| async move { admin.versions(&task, run).await })
    }

    /// As a safetensors file.
    fn pull(&self, py: Python, task: String, chosen: Chosen) -> PyResult<Py<PyBytes>> {
        let download = self.call(py, |admin| async move {
            admin.pull(&task, state_dict::Format::Safetensors, &choice(chosen)).await
        })?;
        Ok(PyBytes::new(py, &download.bytes).unbind())
    }

    fn pull_to(&self, py: Python, task: String, file: PathBuf, chosen: Chosen) -> PyResult<String> {
        self.json(py, |admin| async move { admin.pull_to(&task, &file, &choice(chosen)).await })
    }

    fn push(
        &self,
        py: Python,
        task: String,
        weights: Weights,
        noted: Noted,
        if_version: Option<u32>,
    ) -> PyResult<String> {
        self.json(py, |admin| async move {
            let weights = match weights {
                Weights::Safetensors(bytes) => safetensors_file(Bytes::from_owner(bytes)),
                Weights::File(path) => read_weights(&path)?,
            };
            admin.push(&task, weights, notes(noted), if_version).await
        })
    }

    fn metrics(&self, py: Python, task: String, noted: Noted, chosen: Chosen) -> PyResult<String> {
        let notes = notes(noted);
        self.json(py, |admin| async move { admin.metrics(&task, &notes, &choice(chosen)).await })
    }

    fn publish(&self, py: Python, task: String, chosen: Chosen) -> PyResult<String> {
        self.json(py, |admin| async move { admin.publish(&task, &choice(chosen)).await })
    }

    fn unpublish(&self, py: Python, task: String, schema: Option<String>) -> PyResult<String> {
        self.json(py, |admin| async move { admin.unpublish(&task, schema.as_deref()).await })
    }

    fn tables(&self, py: Python, task: String, chosen: Chosen) -> PyResult<String> {
        self.json(py, |admin| async move { admin.tables(&task, &choice(chosen)).await })
    }

    fn import_rows(
        &self,
        py: Python,
        task: String,
        table: String,
        file: PathBuf,
        how: (Option<String>, bool, Option<String>, bool),
    ) -> PyResult<String> {
        let (format, words, encoding, replace) = how;
        let import = Import { format: table_format(format)?, words, encoding, replace };
        self.json(py, |admin| async move { admin.import_rows(&task, &table, &file, &import).await })
    }

    fn export_rows(
        &self,
        py: Python,
        task: String,
        table: String,
        file: PathBuf,
        format: Option<String>,
        chosen: Chosen,
    ) -> PyResult<String> {
        let format = table_format(format)?;
        self.json(py, |admin| async move {
            admin.export_rows(&task, &table, &file, format, &choice(chosen)).await
        })
    }

    fn get_rows(
        &self,
        py: Python,
        task: String,
        table: String,
        keys: Vec<String>,
        words: bool,
        chosen: Chosen,
    ) -> PyResult<String> {
        self.json(py, |admin| async move {
            admin.get_rows(&task, &table, &keys, words, &choice(chosen)).await
        })
    }
}

impl Admin {
    fn call<T: Send + 'static, Call: Future<Output = admin::Result<T>> + Send + 'static>(
        &self,
        py: Python,
        call: impl FnOnce(Arc<admin::Admin>) -> Call,
    ) -> PyResult<T> {
        block_on(py, call(self.0.clone()))?.map_err(failure)
    }

    fn json<T: Serialize, Call: Future<Output = admin::Result<T>> + Send + 'static>(
        &self,
        py: Python,
        call: impl FnOnce(Arc<admin::Admin>) -> Call,
    ) -> PyResult<String> {
        self.call(py, |admin| {
            call(admin)
                .map_ok(|reply| serde_json::to_string(&reply).expect("it was read from JSON"))
        })
    }
}

fn failure(error: admin::Error) -> PyErr {
    raise(error.code(), error.message())
}

fn choice((version, round, run): Chosen) -> Choice {
    Choice { version, round, run }
}

fn notes((metrics, note): Noted) -> Notes {
    Notes { metrics, note }
}

fn change((file, set, allow_weaker_privacy): Changed) -> Change {
    Change { file, overrides: Overrides { set }, weakening: Weakening { allow_weaker_privacy } }
}

fn table_format(name: Option<String>) -> PyResult<Option<table::Format>> {
    let format = serde_json::from_value(name.into());
    format.map_err(|error| raise("invalid-options", format!("`format` is wrong: {error}")))
}
