//! Spells the cure for a refusal in Python, for its client and for `covey check`.

use covey_shared::policy::Shortfall;

/// The call that accepts the task. Its keys are a page's in snake case.
pub fn python_line(shortfall: &Shortfall) -> String {
    let snake = |letter: char| match letter.is_ascii_uppercase() {
        true => format!("_{}", letter.to_ascii_lowercase()),
        false => letter.into(),
    };
    let (mut arguments, mut keys) = (Vec::new(), Vec::new());
    for (key, value) in &shortfall.policy {
        let value = match value.as_str() {
            "true" => "True",
            "undefined" => "None",
            number => number,
        };
        let pair = format!("{}={value}", String::from_iter(key.chars().map(snake)));
        match *key {
            "allowTables" => return "a page or `covey join`, since Python has no tables".into(),
            "helper" => arguments.push(pair),
            _ => keys.push(pair),
        }
    }
    if !keys.is_empty() {
        arguments.push(format!("policy=covey.Policy({})", keys.join(", ")));
    }
    format!("covey.connect(url, {})", arguments.join(", "))
}
