//! Files from PyTorch's default exporter, which lists the module's state and notes on each node
//! the call that it came from.

use std::collections::{HashMap, HashSet};

use super::findings::{Findings, changed, label};
use super::restore::{Origin, Restorer, recurrent_names};
use super::usage::{is_uniform, statistics};
use super::{arguments, modes};
use crate::error::{Error, Result};
use crate::onnx::notes::{self, Call};
use crate::onnx::refusals::When;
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
pub struct Listed<'a> {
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

/// Brings back the parameters that were changed, and refuses the calls that Covey cannot follow.
pub fn check<'a>(
    graph: &mut proto::Graph,
    signature: &'a str,
    findings: &mut Findings,
) -> Result<Listed<'a>> {
    arguments::check_formulas(graph, findings)?;
    let listed = Listed::new(signature);
    restore(graph, &listed)?;
    check_mutations(graph, &listed, findings);
    Ok(listed)
}

pub fn roles(graph: &mut proto::Graph, signature: &str, findings: &mut Findings) -> Result<Roles> {
    let listed = check(graph, signature, findings)?;
    let constants = check_constants(graph, &listed, findings)?;

    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    let statistics: HashSet<&str> = graph.node.iter().flat_map(statistics).collect();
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

    let (mut roles, mut absent) = (Roles::new(), Vec::new());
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
                let is_state = is_saved && matches!(kind, "PARAMETER" | "BUFFER");
                absent.extend(is_state.then(|| name.to_owned()));
                continue;
            }
        };
        roles.push((name.into(), role));
    }
    findings.warn(
        &absent,
        "The file leaves out {}, as unused or as folded into a constant. Load the trained state \
         with load_state_dict(state, strict=False).",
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
        let has_statistics = function == "instance_norm" && find("running_mean").is_some();
        if has_statistics && !modes::is_kept_in_eval(&node) {
            return Err(Error::UnsupportedOperator(format!(
                "InstanceNormalization (with track_running_stats, in \"{}\"; leave that out)",
                label(&node)
            )));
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

/// Covey moves the running statistics of a BatchNorm, and no other state that `forward` changes.
fn check_mutations(graph: &proto::Graph, listed: &Listed, findings: &mut Findings) {
    let statistics: HashSet<&str> = graph.node.iter().flat_map(statistics).collect();
    let used: HashSet<&str> = graph.node.iter().flat_map(|node| listed.used_by(node)).collect();
    let unsaved = listed.lines.iter().filter(|line| !line.is_saved).map(|line| line.name);
    let scratch: HashSet<&str> = unsaved.filter(|name| !used.contains(name)).collect();
    let (mut spectral, mut others) = (Vec::new(), Vec::new());
    for &Line { name, .. } in listed.lines.iter().filter(|line| line.kind.ends_with("MUTATION")) {
        let is_known = statistics.contains(name) || name.ends_with("num_batches_tracked");
        if !is_known && !scratch.contains(name) && listed.kinds.contains_key(name) {
            let is_spectral =
                ["._u", "._v", "weight_u", "weight_v"].iter().any(|end| name.ends_with(end));
            if is_spectral { &mut spectral } else { &mut others }.push(("", name.into()));
        }
    }
    findings.refuse(
        When::Always,
        &spectral,
        "spectral norm changes {} in each step, which Covey does not; remove it, or use weight_norm",
    );
    findings.refuse(
        When::Always,
        &others,
        "the module changes {} as it runs, which Covey does not; take that change out of forward",
    );
}

/// Gives whether the optimizer left float constants, into which it may have folded parameters.
fn check_constants(graph: &proto::Graph, listed: &Listed, findings: &mut Findings) -> Result<bool> {
    let floats = graph.initializer.iter().filter(|tensor| tensor.data_type == proto::FLOAT);
    let constants = floats.clone().filter(|tensor| !listed.kinds.contains_key(&tensor.name[..]));
    let sources: HashMap<&str, &str> = (graph.value_info.iter())
        .filter_map(|value| {
            let note =
                value.metadata_props.iter().find(|note| note.key.ends_with("folded_from"))?;
            Some((value.name.as_str(), note.value.as_str()))
        })
        .collect();
    let (mut suspects, mut folded) = (Vec::new(), Vec::new());
    for tensor in constants.clone() {
        let (name, is_uniform) = (tensor.name.as_str(), is_uniform(tensor));
        match sources.get(name) {
            // These take only a parameter's shape or type.
            _ if is_uniform && ["val_", "new_", "_like"].iter().any(|part| name.contains(part)) => {
            }
            // As in `['fc.weight', 'val_0']`.
            Some(list) => {
                let parameters = list.split('\'').filter(|name| listed.is_parameter(name));
                folded.extend(parameters.map(|name| (name, name.into())));
            }
            None => suspects.extend((!is_uniform).then(|| name.to_owned())),
        }
    }
    findings.refuse(
        When::Gradient,
        &folded,
        &format!(
            "the exporter's optimizer folded a use of {{}} into a constant; export it with {EXPORT_LINE}"
        ),
    );
    findings.warn(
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
