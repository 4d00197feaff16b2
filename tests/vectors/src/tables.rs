//! Embedding tables: what a client downloads, and the lookup tables that it uploads.

use covey_shared::Digest;
use covey_shared::encoding::Rows;
use covey_shared::table::{Initializer, Manifest, Shard, Table};
use serde_json::Value;

use crate::numbers::{assert_binding, assert_encodes, contribution};
use crate::{bytes, count, floats, list, parse, real};

fn keys(rows: &Value) -> Vec<u64> {
    list(&rows["keys"]).iter().map(|key| key.as_u64().unwrap()).collect()
}

fn table(fields: &Value) -> Table {
    let shard = |shard| {
        let keys = keys(shard);
        Shard {
            first: keys[0],
            rows: keys.len() as u32,
            digest: Digest::of(&bytes(&shard["blob"])),
        }
    };
    Table {
        dim: count(&fields["dim"]) as usize,
        initializer: Initializer {
            is_normal: fields["normal"] == true,
            scale: real(&fields["scale"]) as f32,
            seed: fields["seed"].as_u64().unwrap(),
        },
        shards: list(&fields["shards"]).iter().map(shard).collect(),
    }
}

pub fn check_manifests() {
    for case in parse(include_str!("../data/manifests.json")) {
        let (blob, tables) = (bytes(&case["manifest"]), list(&case["tables"]));
        let manifest = Manifest::from_bytes(&blob).unwrap();
        assert_eq!(manifest.0, Vec::from_iter(tables.iter().map(table)), "{}", case["name"]);
        #[cfg(not(target_arch = "wasm32"))]
        assert_eq!(manifest.to_bytes(), blob, "{}", case["name"]);

        for (table, fields) in manifest.0.iter().zip(tables) {
            let shards = list(&fields["shards"]);
            let look_up = |key| {
                let blob = shards.get(table.shard_of(key)).map(|shard| bytes(&shard["blob"]));
                let mut row = vec![0.0; table.dim];
                table.look_up(&blob.unwrap_or_default(), key, &mut row);
                row
            };
            for shard in shards {
                let rows = Vec::from_iter(keys(shard).into_iter().flat_map(look_up));
                assert_eq!(rows, floats(&shard["rows"]), "{}", case["name"]);
            }
            for initial in list(&fields["initial"]) {
                let row = look_up(initial["key"].as_u64().unwrap());
                assert_eq!(row, floats(&initial["row"]), "{}", case["name"]);
            }
        }
    }
}

pub fn check_rows() {
    for case in parse(include_str!("../data/rows.json")) {
        assert_binding(&case);
        let rows = list(&case["changed"]).iter().map(|rows| {
            let (keys, values) = (keys(rows), floats(&rows["rows"]));
            Rows { dim: values.len() / keys.len(), keys: keys.into(), values: values.into() }
        });
        assert_encodes(&contribution(&case).with_rows(rows.collect()).unwrap(), &case);
    }
}
