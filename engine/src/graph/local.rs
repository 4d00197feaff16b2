//! Local parameters: frozen in the model that is handed out, and trained by whoever receives it.

use std::collections::HashSet;

use super::Graph;
use super::freeze::Choice;
use crate::error::Error;
use crate::onnx::proto::Tensor;
use crate::onnx::roles;

impl Graph {
    /// Freezes the matching parameters, as [`Graph::freeze`] does, and marks them as local. So
    /// they are not among the flat weights, and the stored graph has their initial values.
    pub fn set_aside(&self, patterns: &[String]) -> Result<Self, Error> {
        if patterns.is_empty() {
            return Ok(self.clone());
        }
        let (mut model, mut trained) = (self.filled(), HashSet::new());
        for (parameter, stays) in
            self.parameters().iter().zip(self.spared(patterns, Choice::Local)?)
        {
            if stays {
                trained.insert(parameter.name.as_str());
            } else {
                roles::mark_local(&mut model.graph, &parameter.name);
            }
        }
        if trained.len() == self.parameters().len() {
            let fault = "the patterns to keep local match only frozen parameters";
            return Err(Error::InvalidOptions(fault.into()));
        }
        let is_frozen = |tensor: &Tensor| !trained.contains(tensor.name.as_str());
        Self::new(model, &is_frozen, true, self.0.warnings.clone())
    }

    /// The same model with what was set aside among its parameters again, in its former order.
    pub fn with_local(self) -> Result<Self, Error> {
        let frozen = &self.0.source.frozen;
        if !frozen.iter().any(|tensor| tensor.local) {
            return Ok(self);
        }
        let stays =
            |tensor: &Tensor| frozen.iter().any(|one| !one.local && one.name == tensor.name);
        Self::new(self.filled(), &stays, true, Vec::new())
    }
}
