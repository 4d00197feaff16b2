//! Reads what PyTorch's default exporter notes on nodes, and keeps Covey's own notes in its place.

use super::proto::{Entry, Node};

/// On a `Gather`: the row of the embedding that gets no gradient.
pub const PADDING: &str = "covey.padding_idx";
/// On an `Identity` through which no gradient passes.
pub const DETACH: &str = "covey.detach";
/// On attention's `Softmax`, which then gives zeros for a row that is all masked, and on the `Where`
/// after it, which gives those zeros in other runtimes.
pub const MASKED: &str = "covey.masked";
/// On a maximum, a minimum or a `Clip` whose gradient goes to the first of equal values.
pub const FIRST: &str = "covey.first";

const LONGEST_PATH: usize = 256;

#[inline(never)]
pub fn get<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.metadata_props.iter().find(|note| note.key == key).map(|note| note.value.as_str())
}

#[inline(never)]
pub fn set(node: &mut Node, key: &str, value: String) {
    node.metadata_props.push(Entry { key: key.into(), value });
}

/// The call that a node came from, such as
/// `%y = call_function[target=torch.ops.aten.linear.default](args = (%x, %p_fc_weight), kwargs = {})`.
pub struct Call<'a> {
    /// `y`, in the example.
    pub result: &'a str,
    /// `linear`, in the example.
    pub function: &'a str,
    arguments: &'a str,
}

impl<'a> Call<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        let (head, target) = get(node, "pkg.torch.onnx.fx_node")?.split_once("target=")?;
        let result = head.split(' ').next()?.trim_start_matches('%');
        let (target, arguments) = target.split_once("](args = (")?;
        let function = target.rsplit('.').nth(1).unwrap_or(target);
        Some(Self { result, function, arguments: arguments.split("), kwargs").next()? })
    }

    /// With any lists flattened, and names without their `%`.
    pub fn arguments(&self) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
        self.arguments.split(',').map(|argument| argument.trim_matches([' ', '%', '[', ']']))
    }
}

/// Reads `2`, `0.25` or `1e-05`, as Python writes them. The standard parser would add its tables
/// to the wasm.
pub fn number(text: &str) -> Option<f32> {
    let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
    let (digits, power) = text.split_once('e').unwrap_or((text, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut digits = whole.chars().chain(fraction.chars());
    let value =
        digits.try_fold(0.0, |rest, digit| Some(rest * 10.0 + f64::from(digit.to_digit(10)?)))?;
    let power = power.parse::<i32>().ok()?.saturating_sub(fraction.len() as i32);
    (!whole.is_empty()).then(|| (sign * value * 10f64.powi(power)) as f32)
}

/// The path of the module that a node came from, with a dot after it unless it is the root.
pub fn module(node: &Node) -> String {
    let mut path = String::new();
    if let Some(scopes) = get(node, "pkg.torch.onnx.name_scopes") {
        // As in `['', 'block', 'block.1', 'linear']`.
        path.push_str(scopes.rsplit('\'').nth(3).unwrap_or(""));
    } else if let Some((scopes, _)) = node.name.rsplit_once('/') {
        // As in `/block/block.1/Gemm`: a numbered module repeats the name of its container.
        for scope in scopes.split('/').filter(|scope| !scope.is_empty()) {
            let (container, number) = scope.rsplit_once('.').unwrap_or(("", scope));
            let repeats = path == container || path.ends_with(&format!(".{container}"));
            path.push_str(if path.is_empty() { "" } else { "." });
            path.push_str(if repeats { number } else { scope });
        }
    }
    // The path is copied for each tensor that the node's call names.
    if path.is_empty() || path.len() > LONGEST_PATH { String::new() } else { path + "." }
}
