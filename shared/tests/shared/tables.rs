//! Embedding tables: their settings, their first rows, and rows through a sum.

use std::collections::BTreeMap;

use covey_shared::encoding::{Aggregate, Capacity, Contribution, Precision, Rows, Scale, Stall};
use covey_shared::table::{Manifest, Shard, Table, parse_key};
use covey_shared::task::{Task, TaskError};
use covey_shared::vector::{Sign, Vector};
use covey_shared::weights::Shape;
use covey_shared::{CohortId, Digest};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const DIM: usize = 4;

fn task(rest: &str) -> Result<Task, TaskError> {
    Task::from_toml(&format!("name = 't'\nmodel = 'm'\n[tables.items]\n{rest}"))
}

#[test]
fn what_cannot_go_with_tables_is_refused_with_the_reason() {
    for (rest, reason) in [
        ("[privacy]\nclip_norm = 1.0\nepsilon = 1.0", "can train as a dense parameter, with noise"),
        ("[compression]\nkeep = 0.5", "only `download_bits`"),
        ("[test]\ndata = 'a.csv'", "use `[evaluate]`"),
        ("optimiser = 'sgd'", "did you mean `tables.items.optimizer`"),
        ("l1 = 0.1", "`tables.items.l1` has an effect only with the optimizers [\"ftrl\"]"),
        ("learning_rate = -1.0", "`tables.items.learning_rate` must be a positive number"),
        ("scale = nan", "`tables.items.scale` must be between"),
        ("shard_rows = 0", "at least 1"),
    ] {
        let error = task(rest).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn first_rows_have_their_distribution_and_follow_the_seed_and_the_key() {
    let draw = |settings: &str, name, key| {
        let mut row = vec![0.0; 12];
        task(settings).unwrap().tables["items"].initializer(name, 12).fill(key, &mut row);
        row
    };
    // The deviation, and the kurtosis, of each.
    for (settings, deviation, kurtosis) in [
        ("scale = 0.3", 0.3, 3.0),
        ("initializer = 'uniform'", 0.1 / 3f64.sqrt(), 1.8),
        ("initializer = 'xavier'", (2.0f64 / (12.0 + 12.0)).sqrt(), 1.8),
    ] {
        let values = Vec::from_iter((0..3000).flat_map(|key| draw(settings, "a", key)));
        let moment =
            |n| values.iter().map(|&v| (f64::from(v) / deviation).powi(n)).sum::<f64>() / 36e3;
        assert!(moment(1).abs() < 0.02 && (moment(2) - 1.0).abs() < 0.03, "{settings}");
        assert!((moment(4) / kurtosis - 1.0).abs() < 0.06, "{settings}");
    }
    assert_eq!(draw("", "a", 7), draw("", "a", 7));
    for other in [draw("seed = 1", "a", 7), draw("", "b", 7), draw("", "a", 7 + (1 << 63))] {
        assert!(other.iter().all(|value| !draw("", "a", 7).contains(value)));
    }
}

#[test]
fn a_manifest_is_read_whole_or_not_at_all() {
    let initializer = task("").unwrap().tables["items"].initializer("items", DIM);
    let shards = [5, u64::MAX].map(|first| Shard { first, rows: 1, digest: Digest::of(b"rows") });
    let manifest = Manifest(vec![Table { dim: DIM, initializer, shards: shards.into() }]);
    let bytes = manifest.to_bytes();
    assert_eq!([0, 5, u64::MAX - 1, u64::MAX].map(|key| manifest.0[0].shard_of(key)), [0, 0, 0, 1]);
    assert_eq!(Manifest::from_bytes(&bytes), Some(manifest));
    assert!((1..bytes.len()).all(|end| Manifest::from_bytes(&bytes[..end]).is_none()));
    let keys =
        ["-1", "18446744073709551615", "18446744073709551616", "-9223372036854775809", "1e3"];
    assert_eq!(keys.map(parse_key), [Some(u64::MAX), Some(u64::MAX), None, None, None]);
}

/// Sums 9 of a cohort of 12, each with that many keys among 400, and gives the plain sum too.
fn round(
    scale: Scale,
    each: usize,
    rng: &mut StdRng,
) -> (Result<Aggregate, Stall>, BTreeMap<u64, Vec<f64>>) {
    let encoding = scale.encoding(&Shape::flat(2), Default::default(), CohortId(rng.random()), 12);
    let (mut sum, mut plain) = (Vector::zeros(encoding.layout()), BTreeMap::new());
    for examples in 1..=9 {
        let keys = rand::seq::index::sample(rng, 400, each).into_iter();
        let keys = Vec::from_iter(keys.map(|key| (key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let values = Vec::from_iter((0..each * DIM).map(|_| rng.random_range(-0.1..0.1f32)));
        for (&key, row) in keys.iter().zip(values.chunks(DIM)) {
            let sums = plain.entry(key).or_insert(vec![0.0; DIM]).iter_mut();
            sums.zip(row).for_each(|(sum, &value)| *sum += examples as f64 * f64::from(value));
        }
        let rows = vec![Rows { dim: DIM, keys: keys.into(), values: values.into() }];
        let own =
            Contribution::new(vec![0.5, -0.25], examples, None, Some(1.0), Some(0.0)).unwrap();
        assert!(!encoding.suits(&own));
        let mut input = encoding.encode(&own.with_rows(rows).unwrap(), 12, rng);
        for (mut to, from) in sum.segments(1 << 30).zip(input.segments(1 << 30)) {
            to.combine(from.bytes, Sign::Plus);
        }
    }
    (encoding.decode_sparse(encoding.sparse().unwrap(), &sum, 9, &[]), plain)
}

#[test]
fn rows_sum_by_key_and_their_capacity_follows_the_cohorts() {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut scale = Scale::FIRST.with_capacity(Some(Capacity::guess([(DIM, 2)].into_iter(), 12)));
    let stall = round(scale, 60, rng).0.unwrap_err();
    assert_eq!(stall.to_string(), Stall::GROWING);
    scale = scale.with_capacity_for(stall.next);

    let mut sizes = Vec::new();
    for (each, bits) in [(60, 64), (60, 32), (60, 32), (2, 32), (2, 32)] {
        let (aggregate, plain) = round(scale, each, rng);
        let mut aggregate = aggregate.unwrap();
        // As it waits in the store for its round.
        let values = aggregate.take_values();
        let stored: Aggregate = serde_json::from_value(serde_json::json!(aggregate)).unwrap();
        let aggregate = stored.with_values(&values);
        assert_eq!(
            (aggregate.bits, aggregate.precision, aggregate.weight),
            (bits, Precision::Ok, 45.0)
        );
        assert!((aggregate.sum[0] - 22.5).abs() < 1e-4 && (aggregate.sum[1] + 11.25).abs() < 1e-4);
        let rows = &aggregate.tables[0].rows;
        assert!(rows.keys().eq(plain.keys()));
        let mut pairs = rows.values().flatten().zip(plain.values().flatten());
        assert!(pairs.all(|(sum, plain)| (sum - plain).abs() < 1e-4));
        sizes.push(aggregate.upload_bytes);
        scale = aggregate.next;
    }
    assert!(sizes[4] * 3 < sizes[2], "{sizes:?}");
}
