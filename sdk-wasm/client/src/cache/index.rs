//! Which versions the cache has, and which of them it keeps when another is saved.

use std::collections::BTreeMap;

const VERSIONS_PER_TASK: usize = 3;
const MOST_BYTES: usize = 512 << 20;

/// The sizes of blobs, by their digests in hexadecimal.
pub(super) type Sizes = Vec<(String, usize)>;

/// One version of a task. Browsers and state folders store these fields under these names.
#[derive(Default)]
#[cfg_attr(not(target_arch = "wasm32"), derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Entry {
    pub task: String,
    pub version: u32,
    /// The server's `ModelInfo` message.
    pub info: Vec<u8>,
    pub blobs: Sizes,
    /// Those of its tables' shards that are stored. It is whole without them.
    pub shards: Sizes,
    /// The schemas for which the server last gave it when asked for no number, with "" for none.
    pub served: Vec<String>,
    /// Whether the app asked for it. One that was only trained on goes when a later one comes.
    pub asked: bool,
    /// When it was last used, in milliseconds since 1970.
    pub used: f64,
}

/// A version to save.
pub(super) struct Change {
    /// It has no sizes yet.
    pub entry: Entry,
    /// Both lists have the sizes of what was downloaded. The other `blobs` must be stored already,
    /// and the other `shards` stay if they are.
    pub blobs: Vec<(String, Option<usize>)>,
    pub shards: Vec<(String, Option<usize>)>,
    /// Else it adds shards, and leaves the version's status as it is.
    pub is_whole: bool,
    /// The bound on all versions' shards together.
    pub shard_bytes: usize,
}

impl Change {
    /// The entries to keep, whose blobs and shards are all that a store needs. `None` if a blob is
    /// missing.
    pub fn apply(self, mut all: Vec<Entry>) -> Option<Vec<Entry>> {
        let Self { entry: mut saved, blobs, shards, is_whole, shard_bytes } = self;
        let mut stored = BTreeMap::new();
        for each in &all {
            add_sizes(&mut stored, &each.blobs);
            add_sizes(&mut stored, &each.shards);
        }
        for (digest, size) in blobs {
            let size = size.or(stored.get(&digest).copied())?;
            saved.blobs.push((digest, size));
        }
        for (digest, size) in shards {
            saved.shards.extend(size.or(stored.get(&digest).copied()).map(|size| (digest, size)));
        }
        let is_same = |each: &Entry| each.task == saved.task && each.version == saved.version;
        if let Some(mut old) = all.iter().position(is_same).map(|at| all.remove(at)) {
            // Training may get rounded weights, which must not replace the exact ones.
            if old.asked && !saved.asked {
                (saved.info, saved.blobs, saved.asked) = (old.info, old.blobs, true);
            }
            old.served.retain(|schema| !saved.served.contains(schema));
            saved.served.append(&mut old.served);
        }
        let mut kept = survivors(saved, all, is_whole);
        limit_shards(&mut kept, shard_bytes);
        Some(kept)
    }
}

fn add_sizes(all: &mut BTreeMap<String, usize>, more: &Sizes) {
    for (digest, size) in more {
        all.insert(digest.clone(), *size);
    }
}

/// `saved`, then those that are served, then the most recently used, as far as they fit.
fn survivors(saved: Entry, others: Vec<Entry>, is_whole: bool) -> Vec<Entry> {
    let rank = |each: &Entry| (!each.served.is_empty(), each.used);
    let mut ranked = Vec::new();
    for mut each in others {
        if each.task == saved.task {
            each.served.retain(|schema| !saved.served.contains(schema));
            if is_whole && each.version < saved.version && !each.asked && each.served.is_empty() {
                continue;
            }
        }
        // There are few, and a sort would add to the wasm module.
        ranked.insert(ranked.partition_point(|other| rank(other) >= rank(&each)), each);
    }
    let mut kept = vec![saved];
    for entry in ranked {
        let mut blobs = BTreeMap::new();
        kept.iter().chain([&entry]).for_each(|each| add_sizes(&mut blobs, &each.blobs));
        let bytes = blobs.values().copied().fold(0, usize::saturating_add);
        let siblings = kept.iter().filter(|each| each.task == entry.task).count();
        if siblings < VERSIONS_PER_TASK && bytes <= MOST_BYTES {
            kept.push(entry);
        }
    }
    kept
}

/// Leaves the entries those of their shards that fit, in order, each once.
fn limit_shards(entries: &mut [Entry], mut capacity: usize) {
    // For each shard that fits, the last entry that has it.
    let mut holders = BTreeMap::new();
    for (index, entry) in entries.iter_mut().enumerate() {
        entry.shards.retain(|(digest, size)| {
            if !holders.contains_key(digest) {
                let Some(left) = capacity.checked_sub(*size) else { return false };
                capacity = left;
            }
            holders.insert(digest.clone(), index) != Some(index)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A version of task `t` that was trained on, with a graph of 1 byte and weights of `size`.
    fn change(version: u32, size: usize) -> Change {
        let entry = Entry { task: "t".into(), version, used: version.into(), ..Entry::default() };
        let blobs = vec![("graph".into(), Some(1)), (format!("weights {version}"), Some(size))];
        Change { entry, blobs, shards: Vec::new(), is_whole: true, shard_bytes: 10 }
    }

    fn asked(version: u32, size: usize) -> Change {
        let mut change = change(version, size);
        change.entry.asked = true;
        change
    }

    fn apply(changes: impl IntoIterator<Item = Change>) -> Vec<Entry> {
        changes.into_iter().fold(Vec::new(), |all, change| change.apply(all).unwrap())
    }

    fn versions(changes: impl IntoIterator<Item = Change>) -> Vec<u32> {
        apply(changes).iter().map(|entry| entry.version).collect()
    }

    #[test]
    fn a_task_keeps_three_versions_and_of_those_it_trained_on_only_the_last() {
        assert_eq!(versions((1..=5).map(|version| change(version, 1))), [5]);
        assert_eq!(versions((1..=5).map(|version| asked(version, 1))), [5, 4, 3]);
        let mut served = change(1, 1);
        served.entry.served.push(String::new());
        assert_eq!(versions([served, asked(2, 1), asked(3, 1), asked(4, 1)]), [4, 1, 3]);
    }

    #[test]
    fn blobs_fit_512_mebibytes_and_a_shared_one_counts_once() {
        let half = 256 << 20;
        assert_eq!(versions([asked(1, half), asked(2, half - 1)]), [2, 1]);
        assert_eq!(versions([asked(1, half), asked(2, half)]), [2]);
        assert_eq!(versions([asked(1, usize::MAX), asked(2, 1)]), [2]);
    }

    #[test]
    fn rounded_weights_do_not_replace_exact_ones_and_a_missing_blob_saves_nothing() {
        assert_eq!(apply([asked(1, 400), change(1, 100)])[0].blobs[1].1, 400);
        let without_graph = || {
            let mut change = change(2, 1);
            change.blobs[0].1 = None;
            change
        };
        assert!(without_graph().apply(Vec::new()).is_none());
        assert_eq!(versions([change(1, 1), without_graph()]), [2]);
    }

    #[test]
    fn the_newest_version_has_first_call_on_the_room_for_shards() {
        let with = |version, shards: &[(&str, Option<usize>)]| Change {
            shards: shards.iter().map(|&(name, size)| (name.into(), size)).collect(),
            ..asked(version, 1)
        };
        let first = with(1, &[("a", Some(4)), ("b", Some(4))]);
        let second = with(2, &[("c", Some(4)), ("b", None), ("c", Some(4)), ("d", None)]);
        let names = |entry: &Entry| String::from_iter(entry.shards.iter().map(|each| &*each.0));
        assert_eq!(Vec::from_iter(apply([first, second]).iter().map(names)), ["cb", "b"]);
    }
}
