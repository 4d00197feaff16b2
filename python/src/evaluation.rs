//! Scores what the user's `predict` gives, with the code that scores the engine's outputs.

use std::sync::Arc;

use covey_client::Error;
use covey_engine::Graph;
use covey_model::fit_options;
use covey_model::scorer::{self, Array, Batch, Means};
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::training::Training;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::caller::Caller;
use crate::error::raise;
use crate::weights::model_error;

/// It is empty once it has given its tally.
#[pyclass]
pub struct Scorer(Option<scorer::Scorer>);

/// Values in row-major order, and their shape.
type Shaped = (PyBuffer<f32>, Vec<usize>);

#[pymethods]
impl Scorer {
    fn expect_probabilities(&mut self, are_probabilities: bool) {
        self.open().expect_probabilities(are_probabilities);
    }

    fn add(
        &mut self,
        py: Python,
        outputs: Shaped,
        labels: Option<Shaped>,
        weights: Option<Shaped>,
    ) -> PyResult<()> {
        let copy = |(values, shape): Shaped| values.to_vec(py).map(|values| (values, shape));
        let (outputs, labels, weights) =
            (copy(outputs)?, labels.map(copy).transpose()?, weights.map(copy).transpose()?);
        let batch = Batch {
            outputs: Array { values: &outputs.0, shape: &outputs.1 },
            labels: labels.as_ref().map(|(values, shape)| Array { values, shape }),
            weights: weights.as_ref().map(|(values, _)| values.as_slice()),
        };
        let scorer = self.open();
        py.detach(|| scorer.add(batch)).map_err(raise_model)
    }

    fn add_means(&mut self, examples: usize, loss: f64, accuracy: Option<f64>) -> PyResult<()> {
        self.open().add_means(Means { examples, loss, accuracy }).map_err(raise_model)
    }
}

impl Scorer {
    fn open(&mut self) -> &mut scorer::Scorer {
        self.0.as_mut().expect("the package keeps no scorer past its call")
    }
}

fn raise_model(error: covey_model::Error) -> PyErr {
    raise(error.code(), error)
}

/// Has `score` fill a tally on the calling thread.
pub async fn tally(
    caller: &Caller,
    score: Arc<Py<PyAny>>,
    graph: &Graph,
    training: &Training,
    scoring: Scoring,
) -> Result<Tally, Error> {
    let options = fit_options(training, 0).map_err(model_error)?;
    let scorer = scorer::Scorer::new(graph, &options, scoring).map_err(model_error)?;
    let fill = move |py: Python| {
        let scorer = Bound::new(py, Scorer(Some(scorer)))?;
        score.call1(py, (&scorer,))?;
        let filled = scorer.borrow_mut().0.take().expect("only this takes it");
        filled.finish().map_err(raise_model)
    };
    caller.call(fill).await
}
