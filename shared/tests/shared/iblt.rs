//! The invertible Bloom lookup table, against a plain map.

use std::collections::BTreeMap;

use covey_shared::iblt::{Entry, Iblt, Stalled};
use covey_shared::vector::{Layout, Vector, Width};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// The sum, in the ring, of clients that each hold some of `keys` random keys, and what it means.
fn summed(table: Iblt, keys: u32, rng: &mut StdRng) -> (Vec<i64>, Vec<Entry>) {
    let (mut lanes, mut plain) = (vec![0; table.lanes() as usize], BTreeMap::new());
    let bound = table.width.bound(table.clients);
    for index in 0..keys {
        // The first key has every bit set, and every client has it at the bound.
        let is_extreme = index == 0;
        let key = Vec::from_iter((0..table.key_bytes).map(|_| rng.random::<u8>()));
        let key = if is_extreme { vec![u8::MAX; key.len()] } else { key };
        let clients = if is_extreme { table.clients } else { rng.random_range(1..=3) };
        let mut sum = vec![0; table.values];
        for _ in 0..clients {
            let mut value = || if is_extreme { -bound } else { rng.random_range(-bound..=bound) };
            let values = Vec::from_iter((0..table.values).map(|_| value()));
            table.insert(&mut lanes, &key, &values);
            sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
        plain.insert(key.clone(), Entry { key, clients, values: sum });
    }
    let layout = Layout { width: table.width, values: lanes.len(), totals: 0 };
    (Vector::new(layout, lanes, &[]).values().collect(), plain.into_values().collect())
}

fn table(capacity: u32, rng: &mut StdRng) -> Iblt {
    Iblt { seed: rng.random(), capacity, key_bytes: 8, values: 2, width: Width::Bits32, clients: 9 }
}

#[test]
fn a_sum_peels_to_each_key_with_its_total() {
    let rng = &mut StdRng::seed_from_u64(1);
    for width in [Width::Bits32, Width::Bits64] {
        for clients in [3, 32, 33, 1024] {
            for (key_bytes, values, keys) in [(8, 5, 2000), (33, 0, 40), (8, 1, 1), (8, 1, 0)] {
                let table = Iblt { key_bytes, values, width, clients, ..table(keys, rng) };
                let (lanes, plain) = summed(table, keys, rng);
                assert_eq!(table.peel(lanes), Ok(plain), "{table:?}");
            }
        }
    }
}

#[test]
fn a_full_table_seldom_stalls_at_any_size() {
    let rng = &mut StdRng::seed_from_u64(2);
    for (keys, tries) in [(2, 2000), (10, 2000), (40, 2000), (150, 1000), (1000, 100), (30_000, 3)]
    {
        let mut stalls = || {
            let table = table(keys, rng);
            table.peel(summed(table, keys, rng).0).is_err()
        };
        let stalls = (0..tries).filter(|_| stalls()).count();
        assert!(stalls <= tries / 300, "{stalls} of {tries} with {keys} keys");
    }
}

#[test]
fn too_many_keys_stall_and_are_counted() {
    let rng = &mut StdRng::seed_from_u64(3);
    let table = table(1000, rng);
    let Err(Stalled { keys }) = table.peel(summed(table, 1400, rng).0) else { panic!("it peeled") };
    assert!((1200..1600).contains(&keys), "{keys}");
    // With no cell empty, each of a key's two copies on average is counted.
    let Err(Stalled { keys }) = table.peel(summed(table, 9000, rng).0) else { panic!("it peeled") };
    assert!((17_000..19_000).contains(&keys), "{keys}");
}

#[test]
fn a_damaged_sum_gives_no_key() {
    let rng = &mut StdRng::seed_from_u64(4);
    for width in [Width::Bits32, Width::Bits64] {
        let table = Iblt { width, ..table(20, rng) };
        let (lanes, _) = summed(table, 20, rng);
        for place in 0..lanes.len() {
            for change in [1, -1, i64::MIN >> (64 - width.bits())] {
                let mut damaged = lanes.clone();
                damaged[place] = damaged[place].wrapping_add(change);
                assert!(table.peel(damaged).is_err(), "lane {place} by {change}");
            }
        }
        assert!(table.peel(lanes.iter().map(|_| rng.random()).collect()).is_err());
        assert!(table.peel(vec![i64::MAX; 3]).is_err());
    }
}
