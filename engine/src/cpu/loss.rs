//! The loss kernels.

/// Smaller probabilities become 0. They cannot move a weight, and their products would be
/// subnormal, which many processors compute a hundred times slower.
const NEGLIGIBLE: f32 = 1e-24;

/// Writes the gradient of the logits, and after it each row's loss and whether it was right.
pub fn cross_entropy(
    classes: usize,
    logits: &[f32],
    labels: &[f32],
    shares: &[f32],
    out: &mut [f32],
) {
    let (gradients, scores) = out.split_at_mut(labels.len() * classes);
    for (row, gradient) in gradients.chunks_mut(classes).enumerate() {
        let logits = &logits[row * classes..][..classes];
        let label = labels[row] as usize;
        let best =
            (1..classes).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
        let mut total = 0.0;
        for (power, logit) in gradient.iter_mut().zip(logits) {
            *power = (logit - logits[best]).exp();
            total += *power;
        }
        for (class, value) in gradient.iter_mut().enumerate() {
            let probability = if *value < NEGLIGIBLE { 0.0 } else { *value / total };
            *value = (probability - f32::from(class == label)) * shares[row];
        }
        scores[2 * row] = total.ln() - (logits[label] - logits[best]);
        scores[2 * row + 1] = f32::from(best == label);
    }
}
