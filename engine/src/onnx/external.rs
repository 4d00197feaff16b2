//! Brings tensors that a model keeps in other files into the model itself.

use std::collections::HashMap;

use super::proto;
use crate::error::{Result, ensure, invalid};
use crate::limits;

/// Gives the contents of a file, named relative to the model's folder.
pub type Reader<'a> = dyn FnMut(&str) -> std::result::Result<Vec<u8>, String> + 'a;

/// Reads each file once, however many tensors are in it.
pub fn inline(graph: &mut proto::Graph, read: &mut Reader) -> Result<()> {
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    let tensors = attributes.filter_map(|attribute| attribute.t.as_deref_mut());
    let mut files: HashMap<String, Vec<u8>> = HashMap::new();
    let (mut loaded, mut copied) = (0usize, 0usize);
    let limit = limits::FILE_BYTES;

    for tensor in graph.initializer.iter_mut().chain(tensors) {
        let entries = std::mem::take(&mut tensor.external_data);
        if std::mem::take(&mut tensor.data_location) == 0 {
            continue;
        }
        let name = &tensor.name;
        let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key| {
            let parsed = entry(key).map(|text| text.parse::<usize>()).transpose();
            parsed.map_err(|_| invalid!("the external {key} of tensor \"{name}\" is not a size"))
        };
        let location = entry("location").map_or("", String::as_str);
        ensure!(
            stays_in_folder(location),
            "tensor \"{name}\" is kept in \"{location}\", which is not a file in the model's folder"
        );
        if !files.contains_key(location) {
            let file = read(location)
                .map_err(|cause| invalid!("its weights are in \"{location}\": {cause}"))?;
            loaded = loaded.saturating_add(file.len());
            ensure!(loaded <= limit, "its external data is past the limit of {limit} bytes");
            files.insert(location.to_owned(), file);
        }
        let rest = files[location].get(number("offset")?.unwrap_or(0)..);
        let length = number("length")?;
        let bytes = rest.and_then(|rest| rest.get(..length.unwrap_or(rest.len())));
        let bytes = bytes
            .ok_or_else(|| invalid!("\"{location}\" is too short to hold tensor \"{name}\""))?;
        copied += bytes.len();
        ensure!(copied <= limit, "its external data is past the limit of {limit} bytes");
        tensor.raw_data = bytes.to_vec();
    }
    Ok(())
}

/// Judges by the rules of every platform at once: `:` starts a drive or a URL, `%` can spell
/// a dot in a URL, and Windows ignores a name's trailing dots and spaces.
fn stays_in_folder(location: &str) -> bool {
    !location.contains(|c: char| c == ':' || c == '%' || c.is_control())
        && location
            .split(['/', '\\'])
            .all(|part| part == "." || !part.trim_matches(['.', ' ']).is_empty())
}
