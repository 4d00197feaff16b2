//! Freezing parameters by their names.

use std::collections::{HashMap, HashSet};

use super::Graph;
use crate::error::Error;
use crate::onnx::roles::{self, Role};

/// `*` stands for any run of characters.
fn fits(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let skip = |name: &str, part: &str| name.find(part).map(|at| at + part.len());
    between.is_some_and(|name| {
        middle.split('*').try_fold(0, |at, part| Some(at + skip(&name[at..], part)?)).is_some()
    })
}

/// A pattern that fits a module's path matches everything in the module.
fn matches(pattern: &str, name: &str) -> bool {
    fits(pattern, name) || name.match_indices('.').any(|(at, _)| fits(pattern, &name[..at]))
}

impl Graph {
    /// The same model with the matching tensors frozen at their initial values. A pattern is a
    /// name, in which `*` stands for anything, and it also matches what is under that name.
    ///
    /// Frozen tensors are not among the parameters or the flat weights, and are not
    /// differentiated. A BatchNorm whose running statistics are frozen uses them in training too.
    pub fn freeze(&self, patterns: &[String]) -> Result<Self, Error> {
        if patterns.is_empty() {
            return Ok(self.clone());
        }
        let moves = self.parameters().iter().zip(self.spared(patterns, "freeze")?);
        let trained: HashSet<&str> =
            moves.filter(|pair| pair.1).map(|pair| &pair.0.name[..]).collect();
        let is_frozen =
            |tensor: &crate::onnx::proto::Tensor| !trained.contains(tensor.name.as_str());
        Self::new(self.filled(), &is_frozen, true, self.0.warnings.clone())
    }

    /// The names and shapes of the frozen tensors.
    pub fn frozen(&self) -> Vec<(String, Vec<usize>)> {
        self.0.source.frozen.iter().map(|one| (one.name.clone(), one.shape.clone())).collect()
    }

    /// For each parameter, whether no pattern matches it under any of its names. Errors say
    /// that the patterns are "to `verb`".
    pub(crate) fn spared(&self, patterns: &[String], verb: &str) -> Result<Vec<bool>, Error> {
        let tensors = self.tensors().enumerate().map(|(at, tensor)| (tensor.name.as_str(), at));
        let places: HashMap<&str, usize> = tensors.collect();
        let mut moves = vec![true; places.len()];
        for pattern in patterns {
            let mut is_used = false;
            for (name, role) in roles::read(&self.0.source.model.graph) {
                let own = if let Role::Tied(other) = &role { other } else { name };
                if let Some(&at) = places.get(own).filter(|_| matches(pattern, name)) {
                    (moves[at], is_used) = (false, true);
                }
            }
            if !is_used {
                let example = self.tensors().next().map_or("", |tensor| &tensor.name);
                return Err(Error::InvalidOptions(format!(
                    "the pattern \"{pattern}\" to {verb} matches no parameter; they have names \
                     like \"{example}\""
                )));
            }
        }
        moves.truncate(self.parameters().len());
        let mut left = self.parameters().iter().zip(&moves);
        if !patterns.is_empty() && !left.any(|(parameter, &moves)| moves && !parameter.statistic) {
            return Err(Error::InvalidOptions(format!(
                "the patterns to {verb} leave nothing to train"
            )));
        }
        Ok(moves)
    }
}
