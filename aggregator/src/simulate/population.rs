//! The simulated clients' data and the test set, as the model's input.

use anyhow::{Result, bail, ensure};
use covey_engine::{Dataset, Values};
use covey_sdk::LocalModel;
use covey_shared::data::PerFeature;

use super::idx::Examples;
use crate::task_file::TaskFile;

pub struct Population {
    training: Examples,
    /// The rows of each client that has any.
    clients: Vec<Vec<usize>>,
    test: Examples,
    input: String,
    output: Option<String>,
    /// Scale and offset for each value of a row.
    transform: Vec<(f32, f32)>,
}

impl Population {
    pub fn new(
        file: &TaskFile,
        training: Examples,
        test: Examples,
        mut clients: Vec<Vec<usize>>,
    ) -> Result<Self> {
        let [input] = file.graph.inputs() else { bail!("IDX files feed a model with one input") };
        let length = input.row_len();
        for Examples { row_len, .. } in [&training, &test] {
            ensure!(
                *row_len == length,
                "the images have {row_len} values, and the model's input has {length}"
            );
        }
        let spread = |numbers: &PerFeature, value: usize| {
            numbers.as_slice()[value * numbers.as_slice().len() / length] as f32
        };
        let data = &file.task.data;
        let transform = (0..length)
            .map(|value| (spread(&data.scale, value), spread(&data.offset, value)))
            .collect();
        clients.retain(|rows| !rows.is_empty());

        let population = Self {
            training,
            clients,
            test,
            input: input.name.clone(),
            output: file.task.train.output.clone(),
            transform,
        };
        // One row of each label shows a label that the model lacks, before any round begins.
        let labels = &population.training.labels;
        let sample: Vec<usize> = (0..=u8::MAX)
            .filter_map(|label| labels.iter().position(|&each| each == label))
            .collect();
        population
            .dataset(&population.training, &sample)
            .validate(&file.graph, &file.fit_options()?)?;
        Ok(population)
    }

    pub fn len(&self) -> usize {
        self.clients.len()
    }

    pub fn client_data(&self, client: usize) -> Dataset {
        self.dataset(&self.training, &self.clients[client])
    }

    fn dataset(&self, examples: &Examples, rows: &[usize]) -> Dataset {
        let mut x = Vec::with_capacity(rows.len() * examples.row_len);
        for row in rows {
            let pixels = &examples.pixels[row * examples.row_len..][..examples.row_len];
            x.extend(
                pixels
                    .iter()
                    .zip(&self.transform)
                    .map(|(&raw, (scale, offset))| f32::from(raw) * scale + offset),
            );
        }
        let labels = Values::I32(rows.iter().map(|&row| examples.labels[row].into()).collect());
        Dataset {
            inputs: vec![(self.input.clone(), Values::F32(x))],
            labels: Some(labels),
            weights: None,
        }
    }

    pub fn test_data(&self) -> Dataset {
        self.dataset(&self.test, &(0..self.test.labels.len()).collect::<Vec<_>>())
    }

    /// `test` is [`Self::test_data`], made once.
    pub async fn test_accuracy(&self, model: &mut LocalModel, test: &Dataset) -> Result<f64> {
        let labels = &self.test.labels;
        let scores = model.predict(&test.inputs, self.output.as_deref()).await?;
        let guess =
            |scores: &[f32]| (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b]));
        let guesses = scores.chunks(scores.len() / labels.len()).map(guess);
        Ok(guesses.zip(labels).filter(|&(guess, &label)| guess == Some(label.into())).count()
            as f64
            / labels.len() as f64)
    }
}
