//! Files from PyTorch's TorchScript exporter, which lists nothing but leaves marks.
//!
//! What it folds is named `onnx::…`, a tensor that it merged with an equal one becomes an
//! `Identity`, and a node is named after its module. Only a name tells a parameter from a buffer.

use std::collections::{HashMap, HashSet};

use super::findings::{Findings, changed};
use super::restore::{Origin, Restorer, recurrent_names, transposed};
use super::usage::{by_use, is_uniform};
use crate::error::Result;
use crate::onnx::refusals::When;
use crate::onnx::roles::{Role, Roles};
use crate::onnx::{EXPORT_LINE, notes, proto, tensor};

/// Words in the names that people give to buffers.
const BUFFER_WORDS: [&str; 12] =
    ["buffer", "causal", "cos", "freq", "freqs", "mask", "mean", "pe", "sin", "std", "tril", "var"];

/// The default exporter's folded tensors are `val_…`, and come here once its notes are stripped.
fn is_folded(name: &str) -> bool {
    name.starts_with("onnx::") || name.starts_with("val_")
}

pub fn roles(graph: &mut proto::Graph, findings: &mut Findings) -> Result<Roles> {
    let mut ties = restore(graph, findings)?;
    mark_padding(graph, findings);
    let (mut roles, mut trained, mut fixed) = (Roles::new(), Vec::new(), Vec::new());
    let is_mask = masks(graph);
    let losses = graph.node.iter().filter(|node| node.op_type.ends_with("Loss"));
    let class_weights: HashSet<&str> =
        losses.filter_map(|node| Some(&node.input.get(2)?[..])).collect();
    for ((name, mut role), tensor) in by_use(graph).into_iter().zip(&graph.initializer) {
        if is_folded(&name) {
            let is_literal = name.starts_with("val_") && tensor.dims.is_empty();
            if role != Role::Buffer && !is_literal && !is_mask.contains(name.as_str()) {
                return Err(changed("folded parameters or buffers into", &name));
            }
            continue;
        }
        let own = name.rsplit('.').next().unwrap_or(&name);
        if role == Role::Parameter {
            let is_named = own.contains("weight") || own.contains("bias");
            if own == "pos_weight" || class_weights.contains(name.as_str()) {
                // PyTorch's losses take no gradient for these.
                role = Role::Buffer;
            } else if is_mask.contains(name.as_str())
                || (!is_named
                    && !own.starts_with("log")
                    && own.split('_').any(|word| BUFFER_WORDS.contains(&word)))
            {
                role = Role::Buffer;
                fixed.push(name.clone());
            } else if !is_named {
                trained.push(name.clone());
            }
        }
        if let (Role::Statistic, Some(module)) = (&role, name.strip_suffix("running_var")) {
            ties.push((format!("{module}num_batches_tracked"), Role::Counter));
        }
        roles.push((name, role));
    }
    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    roles.extend(ties.into_iter().filter(|(name, _)| !stored.contains(name.as_str())));

    check_input_scales(graph, &trained, findings);
    let warning = "The file does not tell parameters from buffers. Covey";
    let advice = format!("To be sure, export with {EXPORT_LINE}.");
    findings
        .warn(&trained, &format!("{warning} trains {{}}; freeze any that is a buffer. {advice}"));
    findings.warn(
        &fixed,
        &format!("{warning} takes {{}} for buffers, and does not train them. {advice}"),
    );
    let has_dropout = graph.node.iter().any(|node| node.op_type == "Dropout");
    let dropout = if has_dropout { "" } else { "dropout, " };
    findings.warnings.push(format!(
        "With dynamo=False the exporter removes {dropout}detach() and torch.no_grad(). If the \
         module has any, export with {EXPORT_LINE}."
    ));
    Ok(roles)
}

/// What shifts or scales an input before any layer is far more often its mean or deviation than a
/// parameter.
fn check_input_scales(graph: &proto::Graph, unnamed: &[String], findings: &mut Findings) {
    let unnamed: HashSet<&str> = unnamed.iter().map(String::as_str).collect();
    let mut raw: HashSet<&str> = graph.input.iter().map(|port| &port.name[..]).collect();
    let mut places = Vec::new();
    for node in graph.node.iter().filter(|node| matches!(&node.op_type[..], "Sub" | "Div" | "Mul"))
    {
        if let ([x, by], [result]) = (&node.input[..], &node.output[..])
            && raw.contains(x.as_str())
        {
            raw.insert(result);
            let is_statistic = node.op_type != "Mul" && unnamed.contains(by.as_str());
            places.extend(is_statistic.then(|| (by.as_str(), by.clone())));
        }
    }
    findings.refuse(
        When::Unchosen,
        &places,
        &format!(
            "the file does not say whether {{}} are parameters or buffers; list what should \
             train in `trainable`, or export it with {EXPORT_LINE}"
        ),
    );
}

/// The tensors that are only compared, cast or sliced on their way to a comparison, as a causal
/// mask is, whatever its name.
fn masks(graph: &proto::Graph) -> HashSet<&str> {
    let mut counted: HashSet<&str> = graph.output.iter().map(|port| &port.name[..]).collect();
    for node in graph.node.iter().rev() {
        let is_test = matches!(&node.op_type[..], "Equal" | "Less" | "Greater" | "Shape");
        if !is_test && node.output.iter().any(|name| counted.contains(name.as_str())) {
            let first = usize::from(node.op_type == "Where");
            counted.extend(node.input.iter().skip(first).map(String::as_str));
        }
    }
    let names = graph.initializer.iter().map(|tensor| tensor.name.as_str());
    names.filter(|name| !counted.contains(name)).collect()
}

/// Gives the names that turned out to be tied to another.
fn restore(graph: &mut proto::Graph, findings: &mut Findings) -> Result<Roles> {
    let adds = graph.node.iter().filter(|node| node.op_type == "Add" && node.input.len() == 2);
    let sides = adds.flat_map(|node| [0, 1].map(|side| (&node.input[side], &node.input[1 - side])));
    let weights: HashMap<String, String> = sides
        .filter_map(|(sum, bias)| {
            Some((sum.clone(), format!("{}weight", bias.strip_suffix("bias")?)))
        })
        .collect();
    let tables = graph.node.iter().filter(|node| node.op_type == "Gather");
    let tables: Vec<String> = tables.filter_map(|node| node.input.first().cloned()).collect();
    let norms = graph.node.iter().filter(|node| node.op_type == "InstanceNormalization");
    let norms: HashSet<String> = norms.map(notes::module).filter(|path| !path.is_empty()).collect();

    let mut restorer = Restorer::new(graph);
    let tables: Vec<String> =
        tables.into_iter().filter(|name| restorer.stored(name).is_some()).take(8).collect();
    let mut layers: HashMap<String, usize> = HashMap::new();
    // The name that each folded tensor got, for a layer that is called again.
    let mut names: HashMap<String, String> = HashMap::new();
    let (mut ties, mut guessed) = (Roles::new(), Vec::new());
    for mut node in std::mem::take(&mut graph.node) {
        if let ("Identity", [source], [copy]) =
            (&node.op_type[..], &node.input[..], &node.output[..])
            && let Some(stored) = restorer.stored(source)
        {
            // Nobody ties tensors of zeros or ones, but other equal ones may be tied or copied.
            if !is_uniform(stored) {
                return Err(changed("merged another parameter into", source));
            }
            let (dims, values) = (stored.dims.clone(), tensor::floats(stored)?);
            restorer.store(copy, &dims, &values)?;
            continue;
        }
        let module = notes::module(&node);
        ties.extend(tie(&node, &module, &tables));
        let mut layer = 0;
        if recurrent_names(&node, 1, 0).is_some() {
            layer = *layers.entry(module.clone()).and_modify(|layer| *layer += 1).or_default();
        }
        for input in 1..node.input.len().min(4) {
            let old = node.input[input].clone();
            let Some(stored) = restorer.stored(&old).filter(|_| is_folded(&old)) else { continue };
            let origin = match (node.op_type.as_str(), recurrent_names(&node, input, layer)) {
                (_, Some(leaves)) => {
                    if names.insert(old.clone(), String::new()).is_some() {
                        return Err(changed("merged the weights of recurrent layers into", &old));
                    }
                    Origin::Stacked(leaves.iter().map(|leaf| format!("{module}{leaf}")).collect())
                }
                ("MatMul", _) if names.contains_key(&old) => {
                    Origin::Transposed(names[&old].clone())
                }
                ("MatMul", _) if stored.dims.len() == 2 => {
                    let sure = node.output.first().and_then(|product| weights.get(product));
                    // BERT's head keeps the bias in the module around the Linear.
                    let is_outer = |name: &str| {
                        let owner = name.trim_end_matches("weight");
                        module.len() > owner.len() && module.starts_with(owner)
                    };
                    let sure = sure.filter(|name| !is_outer(name));
                    let mut name = sure.cloned().unwrap_or_else(|| format!("{module}weight"));
                    if let Some(table) = tied_table(&restorer, stored, &tables)? {
                        ties.push((std::mem::replace(&mut name, table.clone()), Role::Tied(table)));
                    } else if sure.is_none() {
                        if module.is_empty() || restorer.stored(&name).is_some() {
                            name = format!("{module}weight_{}", names.len());
                        }
                        guessed.push(name.clone());
                    }
                    names.insert(old, name.clone());
                    Origin::Transposed(name)
                }
                ("PRelu", _) => Origin::Widened(format!("{module}weight")),
                ("Mul", _) if norms.contains(&module) => Origin::Widened(format!("{module}weight")),
                ("Add", _) if norms.contains(&module) => Origin::Widened(format!("{module}bias")),
                _ => continue,
            };
            restorer.restore(&mut node, input, origin)?;
        }
        restorer.keep(node);
    }
    restorer.finish(graph);
    findings.warn(
        &guessed,
        &format!(
            "The exporter transposed and renamed some weights. Covey trains them as {{}}, which \
             may not be their names in the module. To keep the names, export with {EXPORT_LINE}."
        ),
    );
    Ok(ties)
}

/// Where nothing is folded, a module that reads another's embedding as its own weight is tied to
/// it. A module's later calls have a number after its name.
fn tie(node: &proto::Node, module: &str, tables: &[String]) -> Option<(String, Role)> {
    let table = node.input.iter().find(|name| tables.contains(name))?;
    let (owner, path) = (table.strip_suffix(".weight")?, module.strip_suffix('.')?);
    let is_recall = path.rsplit_once('_').is_some_and(|(_, count)| count.parse::<u32>().is_ok());
    let is_own = is_recall || path == owner || owner.starts_with(module);
    let is_weight = matches!(&node.op_type[..], "Gather" | "Gemm" | "Transpose");
    (is_weight && !is_own).then(|| (format!("{module}weight"), Role::Tied(table.clone())))
}

/// The embedding of which `folded` is the transpose, as a language model's head often is.
fn tied_table(
    restorer: &Restorer,
    folded: &proto::Tensor,
    tables: &[String],
) -> Result<Option<String>> {
    for table in tables.iter().filter_map(|name| restorer.stored(name)) {
        if table.dims.iter().eq(folded.dims.iter().rev())
            && !table.dims.contains(&0)
            && *tensor::floats(table)?
                == transposed(&tensor::floats(folded)?, folded.dims[1] as usize)[..]
        {
            return Ok(Some(table.name.clone()));
        }
    }
    Ok(None)
}

/// PyTorch fills an embedding's `padding_idx` with zeros, which is the only trace of it here.
fn mark_padding(graph: &mut proto::Graph, findings: &mut Findings) {
    let reads_rows = |node: &proto::Node| {
        node.op_type == "Gather" && node.attribute.iter().all(|attribute| attribute.i() == 0)
    };
    let lookups = graph.node.iter().filter(|node| reads_rows(node));
    let tables: HashSet<&String> = lookups.filter_map(|node| node.input.first()).collect();
    let (mut rows, mut names) = (HashMap::new(), Vec::new());
    for table in graph.initializer.iter().filter(|tensor| tables.contains(&tensor.name)) {
        let (&[2..=i64::MAX, width @ 1..=i64::MAX], Ok(values)) =
            (&table.dims[..], tensor::floats(table))
        else {
            continue;
        };
        let all = values.chunks(width as usize).enumerate();
        let mut empty = all.filter(|(_, row)| row.iter().all(|&value| value == 0.0));
        if let (Some((row, _)), None) = (empty.next(), empty.next()) {
            rows.insert(table.name.clone(), row);
            names.push(table.name.clone());
        }
    }
    for node in graph.node.iter_mut().filter(|node| reads_rows(node)) {
        if let Some(row) = node.input.first().and_then(|table| rows.get(table)) {
            notes::set(node, notes::PADDING, row.to_string());
        }
    }
    findings.warn(
        &names,
        &format!(
            "One row of {{}} is all zeros, so Covey takes it for the padding_idx and does not train \
             it. To be sure, export with {EXPORT_LINE}."
        ),
    );
}
