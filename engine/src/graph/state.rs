//! The way back to PyTorch: a model's tensors as its `state_dict` has them.

use std::collections::HashMap;

use super::Graph;
use crate::error::{Error, invalid};
use crate::onnx::proto;
use crate::onnx::roles::{self, Role};
use crate::onnx::tensor::{Data, Known};

#[derive(Clone, Debug, PartialEq)]
pub struct StateTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: StateValues,
    /// Its place among [`Graph::parameters`], if it is one of them under any of its names.
    pub parameter: Option<usize>,
}

/// Row-major.
#[derive(Clone, Debug, PartialEq)]
pub enum StateValues {
    F32(Vec<f32>),
    I64(Vec<i64>),
    Bool(Vec<bool>),
}

impl Graph {
    /// What `load_state_dict` wants, as far as the file tells: these weights, the frozen tensors,
    /// the buffers, and a tied parameter under each of its names. A `num_batches_tracked` is 0
    /// unless the file holds it.
    pub fn state(&self, weights: &[f32]) -> Result<Vec<StateTensor>, Error> {
        self.check_weights(weights)?;
        let graph = &self.0.source.model.graph;
        let trained: HashMap<&str, usize> =
            (self.parameters().iter().map(|one| &one.name[..])).zip(0..).collect();
        let stored: HashMap<&str, usize> =
            (graph.initializer.iter().map(|one| &one.name[..])).zip(0..).collect();
        let (mut state, mut total) = (Vec::new(), 0);
        for (name, role) in roles::read(graph) {
            let own = if let Role::Tied(other) = &role { other } else { name };
            let (shape, values) = match (trained.get(own), stored.get(own)) {
                (Some(&at), _) => {
                    let parameter = &self.parameters()[at];
                    (
                        parameter.shape.clone(),
                        StateValues::F32(weights[parameter.range.clone()].to_vec()),
                    )
                }
                (_, Some(&at)) => values(&graph.initializer[at])?,
                _ if role == Role::Counter => (Vec::new(), StateValues::I64(vec![0])),
                _ => return Err(invalid!("it names \"{own}\" but does not hold it")),
            };
            total += shape.iter().product::<usize>();
            if total > crate::limits::VALUES {
                return Err(invalid!(
                    "its state is past the limit of {} values",
                    crate::limits::VALUES
                ));
            }
            let parameter = trained.get(own).copied();
            state.push(StateTensor { name: name.into(), shape, values, parameter });
        }
        Ok(state)
    }
}

fn values(tensor: &proto::Tensor) -> Result<(Vec<usize>, StateValues), Error> {
    let Known { shape, data } = Known::read(tensor)?;
    let values = match data {
        Data::Floats(values) => StateValues::F32(values.to_vec()),
        Data::Ints(values) if tensor.data_type == proto::BOOL => {
            StateValues::Bool(values.iter().map(|&value| value != 0).collect())
        }
        Data::Ints(values) => StateValues::I64(values.to_vec()),
    };
    Ok((shape, values))
}
