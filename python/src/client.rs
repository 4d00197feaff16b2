//! A client of one aggregator, and its calls outside a session.

use std::path::PathBuf;
use std::sync::Arc;

use covey_aggregator::cli::claiming;
use covey_aggregator::python_line;
use covey_client::platform::{System, read_authorities};
use covey_client::{CacheStore, ClientOptions, DeviceState, Error, TokenSource, Version};
use futures_util::future::Abortable;
use pyo3::prelude::*;

use crate::caller::{block_on, drive};
use crate::error::{describe, raise_client};
use crate::policy::Policy;
use crate::weights::Binding;

#[pyclass(frozen)]
pub struct Client(pub Arc<covey_client::Client>);

/// The function runs on a thread of its own, since a token may expire during a long `fit`.
fn token_from(function: Py<PyAny>) -> TokenSource {
    let function = Arc::new(function);
    Box::new(move || {
        let function = function.clone();
        let call = move |py: Python| {
            let token = function.call0(py).and_then(|token| token.extract(py));
            let failed = |(code, message)| Error::Callback { code, message };
            token.map_err(|error| failed(describe(py, &error)))
        };
        Box::pin(async {
            let token = tokio::task::spawn_blocking(|| Python::try_attach(call)).await;
            token.ok().flatten().unwrap_or(Err(Error::Aborted))
        })
    })
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        url: &str,
        token: Option<Py<PyAny>>,
        helpers: Vec<String>,
        policy: Policy,
        state_dir: Option<PathBuf>,
        ca_cert: Option<PathBuf>,
    ) -> PyResult<Self> {
        let connect = || {
            let authorities = ca_cert.as_deref().map(read_authorities).transpose()?;
            let platform = Arc::new(System::with(url, authorities.as_deref(), python_line)?);
            let device_state = match state_dir {
                Some(path) => DeviceState::folder(path, url),
                None => DeviceState::default_for(url).map_err(|_| {
                    Error::Storage("this user has no home folder; give `state_dir`".into())
                })?,
            };
            let token = token.map(|token| claiming(device_state.clone(), token_from(token)));
            let options = ClientOptions { token, policy: policy.pinning(&helpers)? };
            Ok(covey_client::Client::on(platform, url, options)?
                .with_cache(CacheStore::beside(&device_state), None)
                .with_device_state(device_state))
        };
        connect().map(|client| Self(Arc::new(client))).map_err(raise_client)
    }

    /// As JSON.
    fn status(&self, py: Python, task: String) -> PyResult<String> {
        let client = self.0.clone();
        block_on(py, async move { client.status(&task).await })?.map_err(raise_client)
    }

    /// Gives the number of the version that it has loaded.
    fn load(
        &self,
        py: Python,
        task: String,
        binding: Py<PyAny>,
        version: Option<u32>,
        schema: Option<String>,
    ) -> PyResult<u32> {
        let (client, binding) = (self.0.clone(), Arc::new(binding));
        let loaded = drive(py, None, async move |caller, stop| {
            let load = async |version: &Version| {
                let mut binding = Binding::new(caller.clone(), binding.clone());
                binding.load(&client.device_state, &task, version).await?;
                Ok(version.info.version)
            };
            let download = client.downloader(&task).model(version, schema.as_deref(), load);
            Abortable::new(download, stop).await.unwrap_or(Err(Error::Aborted))
        })?;
        loaded.map(|(version, _)| version).map_err(raise_client)
    }

    fn will_lose_ledger(&self, task: &str) -> bool {
        self.0.device_state.will_lose_ledger(task)
    }
}
