//! Plans a training step: the forward pass, the loss, the gradients and the optimizer's updates.

use super::{Recipe, State, optimizer};
use crate::Graph;
use crate::error::{Error, Result, ensure};
use crate::ir::{Func, Id, Update};
use crate::lower::{Forward, Training};
use crate::plan::{self, Plan};

pub fn plan(graph: &Graph, recipe: &Recipe, rows: usize) -> Result<Plan> {
    let training = Training { moves: &recipe.moves, key: State::Clock.index(graph) };
    let Forward { mut tape, parameters, outputs, notes } = graph.forward(rows, Some(training))?;
    let objective = &recipe.objective;
    let output = outputs[objective.output].0;
    let scored = objective.score(&mut tape, output, rows, graph.inputs().len(), recipe.weighted)?;

    let is_trained = |&index: &usize| recipe.moves[index] && !graph.parameters()[index].statistic;
    let trained: Vec<usize> = (0..parameters.len()).filter(is_trained).collect();
    let sources: Vec<Id> = trained.iter().map(|&index| parameters[index]).collect();
    let gradients = tape.gradients(scored.from, scored.seed, &sources)?;
    // As in PyTorch, a parameter that the loss does not depend on is not even decayed.
    let found = trained.into_iter().zip(gradients);
    let gradients: Vec<(usize, Id, Id)> =
        found.filter_map(|(index, found)| Some((index, parameters[index], found?))).collect();
    let name = &graph.outputs()[objective.output].name;
    if gradients.is_empty() && recipe.moves.contains(&false) {
        return Err(Error::InvalidOptions(format!(
            "output \"{name}\" depends only on frozen parameters"
        )));
    }
    ensure!(!gradients.is_empty(), "output \"{name}\" depends on no parameter that is trained");

    let (descents, mut updates) = optimizer::apply(&mut tape, graph, recipe, gradients)?;
    let one = tape.scalar(1.0)?;
    for (target, new) in notes.statistics {
        updates.push(Update { target, scale: one, delta: tape.binary(Func::Sub, new, target)? });
    }
    let target = State::Totals.tensor(graph, &mut tape)?;
    updates.push(Update { target, scale: one, delta: tape.reshape(scored.totals, &[2])? });
    plan::compile(&tape, &[], &descents, &updates)
}
