//! The calls of `covey task`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use covey_rounds::statistics::Results;
use covey_server::Weakening;
use covey_server::admin::replies::{
    Changed, EvaluationList, PAGE, StorageFaults, TaskList, TaskStatus, WindowList,
};
use covey_server::task_file::test_set::TestSet;
use covey_server::task_file::{read_model_files, read_task};
use covey_shared::evaluation::Metrics;
use covey_store::Summary;
use futures_util::{Stream, TryStreamExt};
use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder};

use super::client::{Admin, cut_off};
use super::error::{Error, Result};
use super::models::with_model;
use crate::overrides::Overrides;

/// Whoever follows a task asks again, and must not wait long on a server that has gone silent.
const PAGE_LIMIT: Duration = Duration::from_secs(60);

/// What is sent to create, update or restart a task.
pub struct Change {
    pub file: Option<PathBuf>,
    pub overrides: Overrides,
    pub weakening: Weakening,
}

impl Admin {
    pub async fn tasks(&self) -> Result<Vec<Summary>> {
        let TaskList { tasks } = self.call(self.request(Method::GET, &["tasks"])?).await?;
        Ok(tasks)
    }

    pub async fn create(&self, change: &Change) -> Result<Changed> {
        self.call(change.add_to(self.request(Method::POST, &["tasks"])?)?).await
    }

    pub async fn update(&self, task: &str, change: &Change) -> Result<Changed> {
        self.call(change.add_to(self.about(task, Method::PATCH, &[])?)?).await
    }

    pub async fn restart(&self, task: &str, change: &Change) -> Result<Changed> {
        self.call(change.add_to(self.about(task, Method::POST, &["restart"])?)?).await
    }

    pub async fn pause(&self, task: &str) -> Result<Summary> {
        self.call(self.about(task, Method::POST, &["pause"])?).await
    }

    pub async fn resume(&self, task: &str) -> Result<Summary> {
        self.call(self.about(task, Method::POST, &["resume"])?).await
    }

    pub async fn delete(&self, task: &str) -> Result<()> {
        self.send(self.about(task, Method::DELETE, &[])?).await.map(drop)
    }

    pub async fn verify(&self, task: &str) -> Result<StorageFaults> {
        self.call(self.about(task, Method::POST, &["verify"])?).await
    }

    /// With so many of the latest rounds, and the latest evaluations.
    pub async fn status(&self, task: &str, rounds: u32) -> Result<TaskStatus> {
        self.call(self.about(task, Method::GET, &[])?.query(&[("limit", rounds)])).await
    }

    /// With a page of the rounds of a run that came after a version.
    pub async fn status_after(&self, task: &str, run: u32, after: u32) -> Result<TaskStatus> {
        let request = self.about(task, Method::GET, &[])?.query(&[("run", run), ("after", after)]);
        self.call(request.timeout(PAGE_LIMIT)).await
    }

    /// With every round of the current run, and all evaluations.
    pub async fn whole_status(&self, task: &str) -> Result<TaskStatus> {
        let mut status = self.status(task, PAGE).await?;
        let missing =
            status.history.first().map_or(0, |first| first.record.round.saturating_sub(1));
        let (mut earlier, mut after) = (Vec::new(), 0);
        while earlier.len() < missing as usize {
            let more = self.status_after(task, status.summary.run, after).await?.history;
            let changed = || Error::Protocol(anyhow!("the task's history has changed"));
            after = more.last().ok_or_else(changed)?.record.version;
            earlier.extend(more);
        }
        earlier.truncate(missing as usize);
        status.history.splice(..0, earlier);
        if !status.evaluations.is_empty() {
            status.evaluations = self.evaluations(task, None).await?;
        }
        Ok(status)
    }

    /// JSON Lines, in pieces that may end within a line.
    pub async fn records(
        &self,
        task: &str,
        run: Option<u32>,
        after: Option<u32>,
    ) -> Result<impl Stream<Item = Result<Bytes>>> {
        let request = self.about(task, Method::GET, &["records"])?;
        let lines = self.send(request.query(&[("run", run), ("after", after)])).await?;
        Ok(lines.bytes_stream().map_err(cut_off("the records were")))
    }

    pub async fn evaluations(&self, task: &str, after: Option<u32>) -> Result<Vec<Metrics>> {
        let request = self.about(task, Method::GET, &["evaluations"])?;
        let entries = |list: EvaluationList| list.evaluations;
        self.pages(request, after, entries, |metrics| metrics.version).try_collect().await
    }

    /// Of a task's statistics, window by window.
    pub fn results(
        &self,
        task: &str,
        run: Option<u32>,
        after: Option<u32>,
    ) -> Result<impl Stream<Item = Result<Results>>> {
        let request = self.about(task, Method::GET, &["statistics"])?.query(&[("run", run)]);
        Ok(self.pages(request, after, |list: WindowList| list.windows, |results| results.window))
    }
}

/// The name that a task file gives its task.
pub fn task_name(file: &Path) -> Result<String> {
    Ok(read_task(file).with_context(|| file.display().to_string())?.1.name)
}

impl Change {
    fn add_to(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        Ok(request.query(&self.weakening).multipart(self.form()?))
    }

    /// With every file that the settings name. A path in an override is from the current folder.
    fn form(&self) -> anyhow::Result<Form> {
        let patch = self.overrides.patch()?;
        let mut form = Form::new().text("set", patch.to_string());
        let (mut model, mut test) = (None, None);
        if let Some(file) = &self.file {
            let (bytes, task) = read_task(file).with_context(|| file.display().to_string())?;
            form = form.part("task", Part::bytes(bytes));
            model = task.statistics.is_none().then(|| file.with_file_name(task.model));
            test = task.test.data.map(|data| file.with_file_name(data));
        }
        let given = |pointer| patch.pointer(pointer).map(|path| path.as_str().map(PathBuf::from));
        if let Some(path) = given("/model").unwrap_or(model) {
            let read =
                read_model_files(&path).with_context(|| format!("`model` {}", path.display()));
            form = with_model(form, read?);
        }
        if let Some(path) = given("/test/data").unwrap_or(test) {
            for (name, bytes) in TestSet::read(&path)?.files()? {
                form = form.part(name, Part::bytes(bytes.to_vec()));
            }
        }
        Ok(form)
    }
}
