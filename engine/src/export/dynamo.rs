//! Files from PyTorch's default exporter, which lists the module's state and notes on each node
//! the call that it came from.

use std::collections::{HashMap, HashSet};

use super::restore::{Origin, Restorer, recurrent_names};
use super::{Warnings, changed, is_uniform, statistics};
use crate::error::{Error, Result};
use crate::onnx::notes::{self, Call};
use crate::onnx::roles::{Role, Roles};
use crate::onnx::{EXPORT_LINE, proto};

const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";

pub fn signature(graph: &proto::Graph) -> Option<String> {
    graph
        .metadata_props
        .iter()
        .find(|entry| entry.key == SIGNATURE)
        .map(|entry| entry.value.clone())
}

/// A line of the signature, such as `p_fc_weight: PARAMETER target='fc.weight'`.
#[derive(Clone, Copy)]
struct Line<'a> {
    /// What the calls name the tensor.
    alias: &'a str,
    kind: &'a str,
    name: &'a str,
    is_saved: bool,
}

/// The module's tensors.
struct Listed<'a> {
    lines: Vec<Line<'a>>,
    by_alias: HashMap<&'a str, &'a str>,
    kinds: HashMap<&'a str, &'a str>,
}

impl<'a> Listed<'a> {
    fn new(signature: &'a str) -> Self {
        let line = |text: &'a str| {
            let (alias, rest) = text.split_once(": ")?;
            let (kind, target) = rest.split_once(" target='")?;
            let (name, rest) = target.split_once('\'')?;
            Some(Line { alias, kind, name, is_saved: !rest.contains("persistent=False") })
        };
        let lines: Vec<Line> = signature.lines().filter_map(line).collect();
        let inputs = lines.iter().filter(|line| !line.kind.ends_with("MUTATION"));
        Self {
            by_alias: inputs.clone().map(|line| (line.alias, line.name)).collect(),
            kinds: inputs.map(|line| (line.name, line.kind)).collect(),
            lines,
        }
    }

    fn is_parameter(&self, name: &str) -> bool {
        self.kinds.get(name) == Some(&"PARAMETER")
    }

    /// The tensors that a node's call was given.
    fn used_by(&self, node: &proto::Node) -> Vec<&'a str> {
        let arguments = Call::of(node).into_iter().flat_map(|call| call.arguments());
        arguments.filter_map(|alias| self.by_alias.get(alias).copied()).collect()
    }
}

pub fn roles(graph: &mut proto::Graph, signature: &str, warnings: &mut Warnings) -> Result<Roles> {
    let listed = Listed::new(signature);
    restore(graph, &listed)?;
    mark(graph, warnings);
    check_gradients(graph, &listed, warnings);
    let constants = check_constants(graph, &listed, warnings)?;

    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    let statistics: HashSet<&str> = statistics(graph).collect();
    let mut used = HashSet::new();
    // A module that reads another's parameter, under a name that it has too, is tied to it.
    let mut ties: HashMap<String, &str> = HashMap::new();
    for node in &graph.node {
        let module = notes::module(node);
        for name in listed.used_by(node) {
            used.insert(name);
            ties.insert(format!("{module}{}", name.rsplit('.').next().unwrap_or(name)), name);
        }
    }
    let all_notes = graph.node.iter().flat_map(|node| &node.metadata_props);
    let is_as_traced = !used.is_empty()
        && !constants
        && all_notes.clone().all(|note| !note.key.starts_with("pkg.onnxscript."));

    let (mut roles, mut absent, mut mutated) = (Roles::new(), Vec::new(), Vec::new());
    for &Line { kind, name, is_saved, .. } in &listed.lines {
        let is_counter = name.ends_with("num_batches_tracked");
        let is_running = name.ends_with("running_mean") || name.ends_with("running_var");
        let tie = ties.get(name).filter(|&other| stored.contains(other));
        let role = match (kind, stored.contains(name), tie) {
            ("PARAMETER", true, _) => Role::Parameter,
            ("BUFFER", true, _) if statistics.contains(name) => Role::Statistic,
            ("BUFFER", true, _) if is_saved => Role::Buffer,
            ("BUFFER", false, _) if is_counter => Role::Counter,
            ("PARAMETER" | "BUFFER", false, Some(&other)) if !used.contains(name) => {
                Role::Tied(other.into())
            }
            ("PARAMETER", false, _) if used.contains(name) || !is_as_traced => {
                return Err(changed("folded, merged or renamed parameter", name));
            }
            ("BUFFER", false, _) if is_running && (used.contains(name) || !is_as_traced) => {
                return Err(changed("folded or merged the running statistic", name));
            }
            _ => {
                absent.extend((is_saved && matches!(kind, "PARAMETER" | "BUFFER")).then_some(name));
                let is_lost =
                    kind == "BUFFER_MUTATION" && !is_counter && !statistics.contains(name);
                mutated.extend(is_lost.then_some(name));
                continue;
            }
        };
        roles.push((name.into(), role));
    }
    warnings.about(
        &absent,
        "The file leaves out {}, as unused or as folded into a constant. Load the trained state \
         with load_state_dict(state, strict=False).",
    );
    warnings.about(
        &mutated,
        "The module changes {} as it runs. Covey leaves these buffers as they are.",
    );
    Ok(roles)
}

/// Makes an origin from a parameter's name.
type Change = fn(String) -> Origin;

/// The last part of the name that an input of a node has in the module that it came from, and how
/// the exporter's optimizer may have changed it.
fn expected(node: &proto::Node, function: &str, input: usize) -> Option<(&'static str, Change)> {
    let leaf = *["weight", "bias", "running_mean", "running_var"].get(input.checked_sub(1)?)?;
    Some(match (node.op_type.as_str(), function, input) {
        ("MatMul", "linear", 1) => ("weight", Origin::Transposed),
        ("Add", "linear", 1) => ("bias", Origin::Same),
        ("Mul", "group_norm", 1) | ("PRelu", _, 1) => ("weight", Origin::Widened),
        ("Add", "group_norm", 1) => ("bias", Origin::Widened),
        ("InstanceNormalization", "group_norm", _) => return None,
        ("Conv", ..) | ("Gemm", "linear", _) => (leaf, Origin::Same),
        (operator, ..) if operator.ends_with("Normalization") => (leaf, Origin::Same),
        _ => return None,
    })
}

/// Where a node reads an initializer in place of the parameter that its call was given, that
/// parameter was transposed, reordered or merged with an equal one, and is brought back.
fn restore(graph: &mut proto::Graph, listed: &Listed) -> Result<()> {
    let mut restorer = Restorer::new(graph);
    let mut layers: HashMap<String, usize> = HashMap::new();
    for mut node in std::mem::take(&mut graph.node) {
        let used = listed.used_by(&node);
        let find = |leaf: &str| {
            used.iter().rfind(|name| name.ends_with(leaf)).map(|&name| name.to_owned())
        };
        let function = Call::of(&node).map_or("", |call| call.function).to_owned();
        if function == "instance_norm" && find("running_mean").is_some() {
            return Err(Error::UnsupportedOperator(
                "InstanceNormalization (with track_running_stats)".into(),
            ));
        }
        let mut layer = 0;
        if recurrent_names(&node, 1, 0).is_some() {
            let call = notes::get(&node, "pkg.torch.onnx.fx_node").unwrap_or_default();
            layer = *layers.entry(call.into()).and_modify(|layer| *layer += 1).or_default();
        }
        // The optimizer takes a bias of zeros out.
        if let ("Gemm" | "Conv", [_, weight], Some(bias)) =
            (&node.op_type[..], &node.input[..], find("bias"))
            && listed.is_parameter(weight)
            && let Some(&len) = restorer.stored(weight).and_then(|weight| weight.dims.first())
            && (1..=crate::limits::FOLDED as i64).contains(&len)
        {
            restorer.store(&bias, &[len], &vec![0.0; len as usize])?;
            node.input.push(bias);
        }
        for input in 1..node.input.len().min(5) {
            let name = node.input[input].as_str();
            // A fresh normalization layer's zeros are also merged with each other.
            let is_own = used.contains(&name) && node.op_type != "BatchNormalization";
            let Some(stored) = restorer.stored(name).filter(|_| !is_own) else { continue };
            let origin = match recurrent_names(&node, input, layer) {
                Some(leaves) => {
                    leaves.iter().map(|leaf| find(leaf)).collect::<Option<_>>().map(Origin::Stacked)
                }
                None => {
                    expected(&node, &function, input).and_then(|(leaf, make)| find(leaf).map(make))
                }
            };
            // Under another name and with other values, it has had something folded into it.
            let is_copy = listed.kinds.contains_key(name) || is_uniform(stored);
            if let Some(origin) =
                origin.filter(|origin| is_copy || !matches!(origin, Origin::Same(_)))
            {
                restorer.restore(&mut node, input, origin)?;
            }
        }
        restorer.keep(node);
    }
    restorer.finish(graph);
    Ok(())
}

/// Keeps what the calls say about training and the nodes do not.
fn mark(graph: &mut proto::Graph, warnings: &mut Warnings) {
    let mut undropped = Vec::new();
    for node in &mut graph.node {
        let Some(call) = Call::of(node) else { continue };
        let classes = notes::get(node, "pkg.torch.onnx.class_hierarchy").unwrap_or_default();
        let is_positive = |text: &str| text.parse::<u32>().is_err() && text != "0.0";
        let (note, is_undropped) = match (node.op_type.as_str(), call.function) {
            ("Gather", "embedding") => {
                let row = call.arguments().nth(2).filter(|row| row.parse::<u32>().is_ok());
                (row.map(|row| (notes::PADDING, row.to_owned())), false)
            }
            ("Identity", "detach") => (Some((notes::DETACH, String::new())), false),
            ("Identity", _) => (None, classes.contains("modules.dropout.")),
            ("LSTM" | "GRU", _) => (None, call.arguments().nth_back(3).is_some_and(is_positive)),
            ("Attention", _) => (None, call.arguments().nth(4).is_some_and(is_positive)),
            _ => continue,
        };
        let module = notes::module(node).trim_end_matches('.').to_owned();
        if is_undropped && undropped.last() != Some(&module) {
            undropped.push(module);
        }
        if let Some((key, value)) = note {
            notes::set(node, key, value);
        }
    }
    warnings.about(
        &undropped,
        "The file has no dropout for {}. If there should be some, call model.train() before the \
         export, use an opset below 23 for attention, and put nn.Dropout between recurrent layers.",
    );
}

/// Warns where the module may have stopped a gradient that the file lets through.
fn check_gradients(graph: &proto::Graph, listed: &Listed, warnings: &mut Warnings) {
    let calls = graph.node.iter().filter_map(|node| Some((node, Call::of(node)?)));
    let mut seen: HashSet<&str> = calls.clone().map(|(_, call)| call.result).collect();
    seen.extend(graph.input.iter().map(|port| port.name.as_str()));
    let (mut unrecorded, mut removed, mut named) = (Vec::new(), Vec::new(), HashSet::new());
    for (node, call) in calls {
        // Such a block is traced as a function of its own, whose source is generated. So is one
        // under `autocast` or `enable_grad`, which is why this cannot simply stop the gradient.
        let trace = notes::get(node, "pkg.torch.onnx.stack_trace").unwrap_or_default();
        if trace.starts_with("File \"<eval_with_key>") {
            let mut names = listed.used_by(node);
            names.extend(names.is_empty().then_some(call.result));
            unrecorded.extend(names.into_iter().filter(|&name| named.insert(name)));
        }
        // Of `detach().clone()`, only the second name is left.
        let is_copy = |name: &&str| matches!(name.split('_').next(), Some("detach" | "clone"));
        removed.extend(call.arguments().filter(is_copy).filter(|&name| seen.insert(name)));
    }
    warnings.about(
        &unrecorded,
        "The module seems to use {} under torch.no_grad(), which the file does not record, so \
         Covey passes gradients through. Replace the block with .detach() on its results, or \
         freeze its parameters.",
    );
    warnings.about(
        &removed,
        &format!(
            "The exporter's optimizer removed {{}}. If the module calls detach(), Covey passes \
             gradients through it; export with {EXPORT_LINE}."
        ),
    );
}

/// Gives whether the optimizer left float constants, into which it may have folded parameters.
fn check_constants(graph: &proto::Graph, listed: &Listed, warnings: &mut Warnings) -> Result<bool> {
    let floats = graph.initializer.iter().filter(|tensor| tensor.data_type == proto::FLOAT);
    let constants = floats.clone().filter(|tensor| !listed.kinds.contains_key(&tensor.name[..]));
    let suspects: Vec<&str> = constants
        .clone()
        .filter(|tensor| !is_uniform(tensor))
        .map(|tensor| &tensor.name[..])
        .collect();
    warnings.about(
        &suspects,
        &format!(
            "The exporter's optimizer computed the constants {{}}, which Covey does not train. If \
             any comes from a parameter, export with {EXPORT_LINE}."
        ),
    );

    // It also merges a constant of ones or zeros with a parameter that starts out the same.
    let fresh = floats.filter(|tensor| listed.is_parameter(&tensor.name) && is_uniform(tensor));
    let fresh: HashSet<&str> = fresh.map(|tensor| &tensor.name[..]).collect();
    let mut read = HashSet::new();
    let reads = graph.node.iter().flat_map(|node| &node.input).map(String::as_str);
    let fresh: HashSet<&str> =
        reads.filter(|&name| fresh.contains(name) && !read.insert(name)).collect();
    for node in graph.node.iter().filter(|node| Call::of(node).is_some()) {
        let used = listed.used_by(node);
        let mut inputs = node.input.iter().map(String::as_str);
        if let Some(name) = inputs.find(|name| fresh.contains(name) && !used.contains(name)) {
            return Err(changed("merged another tensor into parameter", name));
        }
    }
    Ok(constants.count() > 0)
}
