//! Makes a graph one that any runtime runs for prediction, and drops the nodes that nothing needs.

use std::collections::HashSet;

use super::proto;

/// Covey decides by itself when `BatchNormalization` and `Dropout` train, so a model that it saves
/// can say that they never do.
pub fn tidy(graph: &mut proto::Graph) {
    let mut needed: HashSet<String> = graph.output.iter().map(|port| port.name.clone()).collect();
    let mut nodes = std::mem::take(&mut graph.node);
    while let Some(mut node) = nodes.pop() {
        if !node.output.iter().any(|name| needed.contains(name)) {
            continue;
        }
        let operator = node.op_type.as_str();
        if matches!(operator, "BatchNormalization" | "Dropout" | "MaxPool")
            && !node.output[1..].iter().any(|name| needed.contains(name))
        {
            node.output.truncate(1);
            node.attribute.retain(|attribute| attribute.name != "training_mode");
        }
        if operator == "Dropout" {
            node.input.truncate(2);
        }
        needed.extend(node.input.iter().filter(|name| !name.is_empty()).cloned());
        graph.node.push(node);
    }
    graph.node.reverse();

    // Old files list their initializers among the inputs too, which would outlive a renaming.
    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    graph.input.retain(|port| !stored.contains(port.name.as_str()));
}
