//! Recognizes a model with adapters, such as peft's LoRA. No file records `requires_grad`, and
//! peft can also train biases or other layers, so the task must say what trains.

use std::collections::HashSet;

use super::findings::Findings;
use crate::onnx::refusals::{self, When};
use crate::onnx::roles::{Role, Roles};

/// How the names of adapters begin, with or without peft's wrapper around the model.
const ADAPTERS: [&str; 5] =
    ["lora_", "ia3_l", "vera_lambda", "modules_to_save", "trainable_tokens_"];
/// What peft calls the model that it wraps, with adapters inside it or with prompts beside it.
const WRAPPERS: [&str; 2] = ["base_model.model.", "base_model."];
const DEEPEST: usize = 32;

/// The part of a parameter's name that is its adapter's. peft puts any adapter beside a `base_layer`.
fn adapter<'a>(name: &'a str, wrapped: &HashSet<&str>) -> Option<&'a str> {
    let (mut start, mut found) = (0, None);
    for part in name.split('.').take(DEEPEST) {
        let is_beside =
            wrapped.contains(&name[..start]) && !matches!(part, "base_layer" | "ranknum");
        if is_beside || ADAPTERS.iter().any(|known| part.starts_with(known)) {
            found = found.or(Some(part));
        }
        start += part.len() + 1;
    }
    found
}

pub fn check(roles: &Roles, findings: &mut Findings) {
    let of_role =
        |wanted| roles.iter().filter(move |(_, role)| *role == wanted).map(|pair| &pair.0[..]);
    let names: Vec<&str> = of_role(Role::Parameter).collect();
    let up_to =
        |word: &str| names.iter().find_map(|name| Some(&name[..name.find(word)? + word.len()]));
    let prompts = up_to("prompt_encoder.").and_then(|path| path.strip_suffix("prompt_encoder."));
    let beside = up_to(WRAPPERS[1]).filter(|root| root.strip_suffix(WRAPPERS[1]) == prompts);
    let root = beside.or(up_to(WRAPPERS[0]));
    let layers = names.iter().filter(|_| root.is_some());
    let wrapped: HashSet<&str> =
        layers.filter_map(|name| Some(name.split_once("base_layer.")?.0)).collect();

    let (mut parts, mut base, mut outside) = (Vec::new(), Vec::new(), Vec::new());
    for &name in &names {
        match adapter(name, &wrapped) {
            Some(part) => parts.push(part),
            None if name.starts_with(root.unwrap_or_default()) => base.push(name),
            None => outside.push(name),
        }
    }
    if parts.is_empty() && beside.is_none() {
        return;
    }
    let mut line: Vec<String> =
        refusals::distinct(&parts).iter().map(|part| format!("*{part}")).collect();
    line.extend(refusals::patterns(&outside, &base).into_iter().map(String::from));
    // A BatchNorm whose weights are frozen still follows its batches.
    if of_role(Role::Statistic).next().is_some() {
        line.push("*running_*".into());
    }
    let line = refusals::quoted(&line.iter().map(String::as_str).collect::<Vec<_>>());
    findings.refuse(
        When::Unchosen,
        &base.iter().map(|&name| (name, name.into())).collect::<Vec<_>>(),
        &format!(
            "it has adapters, and the file does not say whether {{}} should train too; to train \
             only the adapters, set trainable = [{line}]"
        ),
    );
}
