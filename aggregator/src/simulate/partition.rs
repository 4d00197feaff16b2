//! Deals a data set's rows out to simulated clients.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use rand::Rng;
use rand::seq::SliceRandom;
use rand_distr::{Distribution, Gamma};

#[derive(Clone, Debug)]
pub enum Partition {
    Iid,
    /// Rows sorted by label and cut into this many shards a client (McMahan et al. 2017).
    Shards(usize),
    /// Each label's rows are split in proportions drawn from a Dirichlet with this concentration.
    Dirichlet(f64),
    /// Rows with the same text in this column stay together.
    Column(String),
}

impl FromStr for Partition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(':') {
            None if text == "iid" => Self::Iid,
            Some(("shards", count)) if let Ok(count @ 1..) = count.parse() => Self::Shards(count),
            Some(("dirichlet", alpha)) if let Ok(alpha @ 1e-3..1e6) = alpha.parse() => {
                Self::Dirichlet(alpha)
            }
            Some(("column", name)) if !name.is_empty() => Self::Column(name.into()),
            _ => bail!(
                "use iid, shards:N with N from 1, dirichlet:A with A from 0.001, or column:NAME"
            ),
        })
    }
}

impl Partition {
    pub fn column(&self) -> Option<&str> {
        if let Self::Column(name) = self { Some(name) } else { None }
    }

    /// Each client's share of `rows`, which index `labels`. A Dirichlet split can leave one none.
    pub fn deal(
        &self,
        mut rows: Vec<usize>,
        labels: &[f32],
        clients: usize,
        rng: &mut impl Rng,
    ) -> Result<Vec<Vec<usize>>> {
        let each = if let &Self::Shards(each) = self { each } else { 1 };
        let parts = clients.saturating_mul(each);
        ensure!(
            parts <= rows.len(),
            "{} examples cannot be cut into {parts} parts; lower --clients",
            rows.len()
        );
        rows.shuffle(rng);
        if !matches!(self, Self::Iid) {
            rows.sort_by(|&a, &b| labels[a].total_cmp(&labels[b]));
        }
        let &Self::Dirichlet(alpha) = self else {
            let cut = |part: usize| part * rows.len() / parts;
            let mut shards: Vec<&[usize]> =
                (0..parts).map(|part| &rows[cut(part)..cut(part + 1)]).collect();
            shards.shuffle(rng);
            return Ok(shards.chunks(each).map(<[_]>::concat).collect());
        };

        let mut dealt = vec![Vec::new(); clients];
        let gamma = Gamma::new(alpha, 1.0)?;
        for class in rows.chunk_by(|&a, &b| labels[a] == labels[b]) {
            let draws: Vec<f64> =
                (0..clients).map(|_| gamma.sample(rng).max(f64::MIN_POSITIVE)).collect();
            let (total, mut sum, mut start) = (draws.iter().sum::<f64>(), 0.0, 0);
            for (client, draw) in dealt.iter_mut().zip(draws) {
                sum += draw;
                let end = (sum / total * class.len() as f64).round() as usize;
                client.extend(&class[start..end]);
                start = end;
            }
        }
        Ok(dealt)
    }
}

/// A client for each key. If there must be fewer, each holds several keys whole.
pub fn by_key(rows: &[usize], keys: &[String], most: Option<usize>) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<&str, Vec<usize>>::new();
    rows.iter().for_each(|&row| groups.entry(&keys[row]).or_default().push(row));
    let count = groups.len().min(most.unwrap_or(usize::MAX));
    let mut dealt = vec![Vec::new(); count];
    for (index, group) in groups.into_values().enumerate() {
        dealt[index % count].extend(group);
    }
    dealt
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    /// The number of distinct labels that each of 20 clients gets.
    fn variety(partition: &str) -> Vec<usize> {
        let labels: Vec<f32> = (0..4000).map(|row| (row % 10) as f32).collect();
        let dealt = partition
            .parse::<Partition>()
            .unwrap()
            .deal((0..4000).collect(), &labels, 20, &mut StdRng::seed_from_u64(1))
            .unwrap();
        let mut rows = dealt.concat();
        rows.sort_unstable();
        assert!(rows.into_iter().eq(0..4000), "{partition} deals each row once");
        dealt
            .iter()
            .map(|rows| rows.iter().map(|&row| row % 10).collect::<HashSet<_>>().len())
            .collect()
    }

    #[test]
    fn partitions_skew_labels_as_named() {
        assert_eq!(variety("iid"), [10; 20]);
        assert!(variety("shards:2").iter().all(|&labels| labels <= 2));
        assert_eq!(variety("dirichlet:1000"), [10; 20]);
        assert!(variety("dirichlet:0.05").iter().sum::<usize>() < 100);
    }

    #[test]
    fn rows_with_one_key_stay_together() {
        let keys = ["b", "a", "c", "a", "b"].map(String::from);
        assert_eq!(by_key(&[0, 1, 2, 3], &keys, None), [vec![1, 3], vec![0], vec![2]]);
        assert_eq!(by_key(&[0, 1, 2, 3, 4], &keys, Some(2)), [vec![1, 3, 2], vec![0, 4]]);
    }
}
