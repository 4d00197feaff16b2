//! Reasons not to train a model, which Covey finds when it reads an export and writes into the model.
//!
//! They do not stop prediction, and most hold only while certain parameters train. So they are
//! judged for each fit, and a saved model carries them.

use super::proto::{self, Entry};

const PREFIX: &str = "covey.refusal.";
/// Says that `trainable` chose the parameters of this stored graph.
pub const CHOSEN: &str = "covey.chosen";
/// Each is judged by a pass over the graph, and an export has at most one for each cause.
const MOST: usize = 32;

/// When a refusal holds.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Always,
    /// While a trained parameter gets a gradient through one of its tensors.
    Gradient,
    /// Likewise, but only until `trainable` says which parameters train.
    Unchosen,
    /// If the model combines the rows of a batch, which shows only once it is lowered.
    Pooled,
}

const KINDS: [&str; 4] = ["always", "gradient", "unchosen", "pooled"];

/// A tensor of the graph, and what a message calls it.
pub type NamedTensor<'a> = (&'a str, &'a str);

pub struct Refusal<'a> {
    pub when: When,
    /// Its `{}` stands for the places at fault.
    pub text: &'a str,
    pub places: Vec<NamedTensor<'a>>,
}

impl Refusal<'_> {
    /// `number` keeps its key apart from the others'.
    pub fn entry(&self, number: usize) -> Entry {
        let mut value = self.text.to_owned();
        for (tensor, label) in &self.places {
            value += &format!("\n{tensor}\t{label}");
        }
        Entry { key: format!("{PREFIX}{}.{number}", KINDS[self.when as usize]), value }
    }
}

pub fn read(graph: &proto::Graph) -> impl Iterator<Item = Refusal<'_>> {
    let all = graph.metadata_props.iter().filter_map(|Entry { key, value }| {
        let kind = key.strip_prefix(PREFIX)?;
        let whens = [When::Always, When::Gradient, When::Unchosen, When::Pooled];
        let when = whens.into_iter().find(|&when| kind.starts_with(KINDS[when as usize]));
        let mut lines = value.split('\n');
        let text = lines.next()?;
        let places = lines.filter_map(|line| line.split_once('\t')).collect();
        Some(Refusal { when: when.unwrap_or(When::Always), text, places })
    });
    all.take(MOST)
}

/// Puts the first few of the distinct `names`, in quotes, in the place of `{}`.
pub fn about(text: &str, names: &[&str]) -> String {
    const MOST_NAMED: usize = 8;
    let mut names = distinct(names);
    let more = names.len().saturating_sub(MOST_NAMED);
    names.truncate(MOST_NAMED);
    let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
    text.replace("{}", &(quoted(&names) + &rest))
}

pub fn quoted(names: &[&str]) -> String {
    format!("\"{}\"", names.join("\", \""))
}

pub fn distinct<'a>(names: &[&'a str]) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.iter().copied().filter(|&name| seen.insert(name)).collect()
}

/// The fewest modules and tensors that hold all of `names` and none of `others`.
pub fn patterns<'a>(names: &[&'a str], others: &[&'a str]) -> Vec<&'a str> {
    const DEEPEST: usize = 32;
    let paths = |name: &'a str| name.match_indices('.').take(DEEPEST).map(|(at, _)| &name[..at]);
    let mut taken = std::collections::HashSet::new();
    for path in others.iter().flat_map(|&name| paths(name)) {
        taken.insert(path);
    }
    let widest = |&name: &&'a str| paths(name).find(|path| !taken.contains(path)).unwrap_or(name);
    distinct(&names.iter().map(widest).collect::<Vec<_>>())
}
