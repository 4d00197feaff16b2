//! Reads a safetensors file as a model with no graph, and works out the role of each tensor.

use std::collections::{BTreeMap, HashMap};

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::record::Record;
use crate::error::{Result, ensure, invalid};
use crate::onnx::roles::{self, Role};
use crate::onnx::{TENSORS_PRODUCER, dtype, proto, tensor};
use crate::{Graph, StateValues, limits};

/// No weight is this large. A mask's `torch.finfo(dtype).min` is, as is an infinity.
const MASKED: f32 = 1e30;
/// What PyTorch's normalization layers call their running statistics.
const STATISTICS: [&str; 2] = ["running_mean", "running_var"];

/// Names what the file is instead, if it is a common mistake.
pub fn open_safetensors(bytes: &[u8]) -> Result<SafeTensors<'_>> {
    SafeTensors::deserialize(bytes).map_err(|cause| match bytes {
        [] => invalid!("the file is empty"),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            invalid!("it is a Git LFS pointer, and not the file itself; run `git lfs pull`")
        }
        _ => invalid!(
            "it is not a whole safetensors file ({cause}); write one with \
             safetensors.torch.save_model, and not with torch.save"
        ),
    })
}

impl Graph {
    /// Reads a `state_dict`. The result has no nodes, and so [cannot run](Graph::can_run).
    pub fn from_safetensors(bytes: &[u8]) -> Result<Self> {
        let file = open_safetensors(bytes)?;
        let views: BTreeMap<&str, TensorView> = file.iter().collect();
        let metadata = SafeTensors::read_metadata(bytes)
            .ok()
            .and_then(|(_, header)| header.metadata().clone());
        let record = Record::read(&metadata.unwrap_or_default(), &|name| views.contains_key(name))?;
        let names = ordered(&views, &record);
        let view_of = |name: &str| &views[record.ties.get(name).map_or(name, String::as_str)];
        check_size(names.iter().map(|name| view_of(name)))?;

        let (mut graph, mut roles, mut masks) = (proto::Graph::default(), Vec::new(), Vec::new());
        for name in names {
            let view = view_of(name);
            if let Some(first) = record.ties.get(name) {
                let is_same = views.get(name).is_none_or(|own| own == view);
                ensure!(is_same, "{first:?} and {name:?} are tied, but differ");
                roles.push((name.into(), Role::Tied(first.clone())));
                continue;
            }
            let values = StateValues::of(name, view)?.into_floats().unwrap_or_default();
            ensure!(!values.iter().any(|value| value.is_nan()), "{name:?} has NaN values");
            let is_mask = values.iter().any(|value| value.abs() >= MASKED);
            let is_fixed = values.is_empty() || record.frozen.contains(name);
            let role = if is_fixed { Role::Buffer } else { role(name, is_mask, &record)? };
            masks.extend((is_mask && record.buffers.is_none()).then_some(name));
            let (data_type, raw_data) = match dtype::to_onnx(view.dtype()) {
                Some(own) if role == Role::Buffer => (own, view.data().to_vec()),
                _ => (proto::FLOAT, tensor::bytes(&values)),
            };
            let dims = view.shape().iter().map(|&len| len as i64).collect();
            let tensor = proto::Tensor { dims, data_type, raw_data, ..Default::default() };
            graph.initializer.push(proto::Tensor { name: name.into(), ..tensor });
            roles.push((name.into(), role));
        }
        roles::write(&mut graph, roles);
        let (producer_name, metadata_props) = (TENSORS_PRODUCER.into(), record.kept.clone());
        let model = proto::Model { producer_name, graph, metadata_props, ..Default::default() };
        Self::new(model, &|_| false, true, Vec::from_iter(mask_warning(&masks)))
    }
}

/// The names of the tensors and of their ties: as the record has them, and the rest by name.
fn ordered<'a>(views: &BTreeMap<&'a str, TensorView>, record: &'a Record) -> Vec<&'a str> {
    let places: HashMap<&str, usize> = record.order.iter().map(String::as_str).zip(0..).collect();
    let mut names = Vec::from_iter(views.keys().copied());
    names.extend(record.ties.keys().map(String::as_str).filter(|name| !views.contains_key(name)));
    names.sort_by_key(|&name| (places.get(name).copied().unwrap_or(usize::MAX), name));
    names
}

fn check_size<'a>(views: impl ExactSizeIterator<Item = &'a TensorView<'a>>) -> Result<()> {
    let (count, most) = (views.len(), limits::TENSORS);
    ensure!(count <= most, "it has {count} tensors, and the limit is {most}");
    let (mut values, mut axes) = (0, 0);
    for view in views {
        values += view.data().len() * 8 / view.dtype().bitsize();
        axes += view.shape().len();
    }
    ensure!(axes <= 8 * most, "its tensors have {axes} axes, and the limit is {}", 8 * most);
    ensure!(
        values <= limits::VALUES,
        "it has {values} values, and the limit is {}; leave what is frozen out of the file",
        limits::VALUES
    );
    Ok(())
}

/// Of a tensor that holds floats and is not frozen.
fn role(name: &str, is_mask: bool, record: &Record) -> Result<Role> {
    let is_buffer = match &record.buffers {
        Some(buffers) => buffers.contains(name),
        None => is_mask || name.rsplit('.').next().is_some_and(|last| STATISTICS.contains(&last)),
    };
    ensure!(is_buffer || !is_mask, "parameter {name:?} has infinite or huge values");
    // Only the module knows which of its buffers training changes, and a mean of no change is none.
    Ok(match (is_buffer, is_mask) {
        (true, true) => Role::Buffer,
        (true, false) => Role::Statistic,
        (false, _) => Role::Parameter,
    })
}

fn mask_warning(masks: &[&str]) -> Option<String> {
    let (first, others) = masks.split_first()?;
    let others =
        if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    Some(format!(
        "Tensors with infinite or huge values count as masks, and do not train: {first:?}{others}."
    ))
}
