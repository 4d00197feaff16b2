//! Choosing by their names the parameters that are frozen, or those that train.

use std::collections::{HashMap, HashSet};

use super::Graph;
use crate::FitOptions;
use crate::error::Error;
use crate::onnx::proto::{Entry, Tensor};
use crate::onnx::refusals::{self, When};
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

/// What a list of patterns picks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Choice {
    Frozen,
    Local,
    Trained,
}

impl Graph {
    /// The same model with the matching tensors frozen at their initial values. A pattern is a
    /// name, in which `*` stands for anything, and it also matches what is under that name.
    ///
    /// Frozen tensors are not among the parameters or the flat weights, and are not
    /// differentiated. A BatchNorm whose running statistics are frozen uses them in training too.
    pub fn freeze(&self, patterns: &[String]) -> Result<Self, Error> {
        self.choose(patterns, Choice::Frozen)
    }

    /// The opposite of [`Graph::freeze`]: every tensor that no pattern matches is frozen. An empty
    /// list freezes nothing.
    pub fn train_only(&self, patterns: &[String]) -> Result<Self, Error> {
        self.choose(patterns, Choice::Trained)
    }

    fn choose(&self, patterns: &[String], choice: Choice) -> Result<Self, Error> {
        if patterns.is_empty() {
            return Ok(self.clone());
        }
        let moves = self.parameters().iter().zip(self.spared(patterns, choice)?);
        let trained: HashSet<&str> =
            moves.filter(|pair| pair.1).map(|pair| &pair.0.name[..]).collect();
        let mut model = self.filled();
        if choice == Choice::Trained
            && refusals::read(&model.graph).any(|one| one.when == When::Unchosen)
        {
            model
                .graph
                .metadata_props
                .push(Entry { key: refusals::CHOSEN.into(), value: String::new() });
        }
        let is_frozen = |tensor: &Tensor| !trained.contains(tensor.name.as_str());
        Self::new(model, &is_frozen, true, self.0.warnings.clone())
    }

    /// The names and shapes of the frozen tensors.
    pub fn frozen(&self) -> Vec<(String, Vec<usize>)> {
        self.0.source.frozen.iter().map(|one| (one.name.clone(), one.shape.clone())).collect()
    }

    /// For each parameter, whether a fit that scores this output changes it. Refuses a fit that
    /// would not be PyTorch's.
    pub(crate) fn moves(&self, options: &FitOptions, output: usize) -> Result<Vec<bool>, Error> {
        let mut moves = self.spared(&options.freeze, Choice::Frozen)?;
        let chosen = self.spared(&options.trainable, Choice::Trained)?;
        moves.iter_mut().zip(chosen).for_each(|(moves, is_chosen)| *moves &= is_chosen);
        self.check_refusals(output, &moves, !options.trainable.is_empty())?;
        Ok(moves)
    }

    /// For each parameter, whether it stays among the trained ones. A pattern may match it under
    /// any of its names.
    pub(super) fn spared(&self, patterns: &[String], choice: Choice) -> Result<Vec<bool>, Error> {
        let verb = ["freeze", "keep local", "train"][choice as usize];
        let picks_trained = choice == Choice::Trained;
        let tensors = self.tensors().enumerate().map(|(at, tensor)| (tensor.name.as_str(), at));
        let places: HashMap<&str, usize> = tensors.collect();
        let mut moves = vec![!picks_trained || patterns.is_empty(); places.len()];
        for pattern in patterns {
            let mut is_used = false;
            let named = roles::read(&self.0.source.model.graph);
            for (name, role) in named.filter(|(name, _)| matches(pattern, name)) {
                let own = if let Role::Tied(other) = &role { other } else { name };
                match places.get(own) {
                    Some(&at) => (moves[at], is_used) = (picks_trained, true),
                    // A buffer is as good as frozen.
                    None => is_used |= role == Role::Buffer && !picks_trained,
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
