//! The names under which the store counts a task's clients. Each is hashed with the task's id.

use covey_shared::Digest;

use crate::call::TokenSubject;

/// By which a subject's contributions are counted against its budget.
pub fn subject(task_id: &str, TokenSubject(name): &TokenSubject) -> Digest {
    Digest::of_parts("covey subject", &[task_id.as_bytes(), name.as_bytes()])
}

/// Of a subject in one version's exact evaluation, which draws on no budget.
pub fn evaluator(task_id: &str, version: u32, TokenSubject(name): &TokenSubject) -> Digest {
    in_version(task_id, "covey evaluator", version, name.as_bytes())
}

/// Of the device with this dedup tag, for one version or window.
pub fn device(task_id: &str, version: u32, dedup_tag: &Digest) -> Digest {
    in_version(task_id, "covey device", version, &dedup_tag.0)
}

fn in_version(task_id: &str, label: &str, version: u32, name: &[u8]) -> Digest {
    Digest::of_parts(label, &[task_id.as_bytes(), &version.to_le_bytes(), name])
}
