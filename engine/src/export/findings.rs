//! The warnings and refusals that a file earns, and the words in which they name its parts.

use crate::error::{Error, invalid};
use crate::onnx::notes::{self, Call};
use crate::onnx::refusals::{self, Refusal, When};
use crate::onnx::{EXPORT_LINE, proto};

/// What the person who exported the model is to hear.
#[derive(Default)]
pub struct Findings {
    pub warnings: Vec<String>,
    pub refusals: Vec<proto::Entry>,
}

impl Findings {
    /// One warning about all of `names`, if there are any.
    pub fn warn(&mut self, names: &[String], text: &str) {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        self.warnings.extend((!names.is_empty()).then(|| refusals::about(text, &names)));
    }

    /// One refusal to train for all of `places`, if there are any.
    pub fn refuse(&mut self, when: When, places: &[(&str, String)], text: &str) {
        if !places.is_empty() {
            let places = places.iter().map(|(tensor, label)| (*tensor, &label[..])).collect();
            self.refusals.push(Refusal { when, text, places }.entry(self.refusals.len()));
        }
    }
}

/// What a message calls a node: its module, or in the model's own `forward` its call.
pub fn label(node: &proto::Node) -> String {
    let mut module = notes::module(node);
    match module.pop() {
        Some(_) => module,
        None => shortened(Call::of(node).map_or(&node.name[..], |call| call.result)),
    }
}

/// A label is copied for each of a node's tensors.
pub fn shortened(name: &str) -> String {
    name.chars().take(128).collect()
}

pub fn changed(change: &str, name: &str) -> Error {
    invalid!(
        "the exporter {change} \"{name}\", so the file may not train as the module does in \
         PyTorch; export it with {EXPORT_LINE}"
    )
}
