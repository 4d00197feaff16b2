//! Reports the records of a DataFrame, a list of dicts or a CSV file.

use std::path::PathBuf;

use covey_client::Job;
use covey_model::Error;
use covey_model::data::{self, Dialect, Entry, RecordTable};
use covey_shared::statistics::Encoder;
use pyo3::prelude::*;

use crate::error::raise;
use crate::session::{Ending, Session};

/// They are read only once the server has said which columns it asks for.
#[pyclass(frozen)]
pub struct Records(Source);

enum Source {
    Csv { path: PathBuf, text: String, dialect: Dialect },
    Table { names: Vec<String>, rows: usize, read: Py<PyAny>, is_ragged: bool },
}

#[pymethods]
impl Records {
    #[staticmethod]
    fn csv(
        py: Python,
        path: PathBuf,
        delimiter: Option<char>,
        decimal: Option<char>,
        encoding: Option<&str>,
    ) -> PyResult<Self> {
        let read = || -> anyhow::Result<String> {
            data::check_csv_size(path.metadata()?.len())?;
            let bytes = std::fs::read(&path)?;
            Ok(data::decode(&bytes, encoding).map_err(Error::Data)?.0.into_owned())
        };
        let unread = |error| raise("invalid-data", format!("{}: {error}", path.display()));
        let text = py.detach(read).map_err(unread)?;
        Ok(Self(Source::Csv { path, text, dialect: Dialect { delimiter, decimal } }))
    }

    /// `read` takes the index of a name, and gives that column.
    #[staticmethod]
    fn table(names: Vec<String>, rows: usize, read: Py<PyAny>, is_ragged: bool) -> Self {
        Self(Source::Table { names, rows, read, is_ragged })
    }
}

impl Records {
    fn add_to(&self, py: Python, encoder: &mut Encoder) -> PyResult<()> {
        match &self.0 {
            Source::Csv { path, text, dialect } => py
                .detach(|| data::add_records(encoder, text, *dialect))
                .map_err(|error| raise(error.code(), format!("{}: {error}", path.display()))),
            Source::Table { names, rows, read, is_ragged } => {
                let invalid = |error: Error| raise(error.code(), error);
                let mut table =
                    RecordTable::new(encoder.query(), names, *rows, *is_ragged).map_err(invalid)?;
                table.fill(|at| read.bind(py).call1((at,))?.try_iter()?.map(entry).collect())?;
                py.detach(|| table.add_to(encoder)).map_err(invalid)
            }
        }
    }
}

fn entry(value: PyResult<Bound<PyAny>>) -> PyResult<Entry> {
    let value = value?;
    let entry = value.extract().map(Entry::Text).or_else(|_| value.extract().map(Entry::List));
    // With another code, the server would see this failure even under noise.
    entry.map_err(|_| raise("invalid-data", "a record has text that is not valid Unicode"))
}

#[pyfunction]
pub fn report(py: Python, session: &Session, records: Py<Records>) -> PyResult<Ending> {
    session.run(py, |caller| {
        Job::report(move |mut encoder| async move {
            caller.call(move |py| records.get().add_to(py, &mut encoder).map(|()| encoder)).await
        })
    })
}
