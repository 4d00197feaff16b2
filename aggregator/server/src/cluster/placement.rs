//! Which node a task's host gives a cohort to.

/// Running a cohort costs about this many times as much as admitting its clients and adding its sum
/// to the round's. It is between 4 and 8, by the processor.
const RUNNING_TO_HOSTING: usize = 6;

/// Every node, best first, for the cohort that `host` seals on its `turn`.
///
/// The least loaded comes first, and equals take turns. The host's own work is in no node's load, so
/// the host comes last on enough turns to be left with an equal part of the whole.
pub(super) fn ranked<N: Copy + PartialEq>(
    host: N,
    mut others: Vec<N>,
    turn: usize,
    load: impl Fn(N) -> u32,
) -> Vec<N> {
    let [before, after] = [turn, turn + 1].map(|turns| hosts_share(turns, others.len() + 1));
    let sits_out = before == after;
    let first = (turn - before) % others.len().max(1);
    others.rotate_left(first);
    others.insert(0, host);
    others.sort_by_cached_key(|&node| (node == host && sits_out, load(node)));
    others
}

/// How many of `turns` are the host's. With R for the ratio, its share s solves 1 + sR = (1 + R) / nodes.
fn hosts_share(turns: usize, nodes: usize) -> usize {
    (turns * (1 + RUNNING_TO_HOSTING).saturating_sub(nodes)).div_ceil(nodes * RUNNING_TO_HOSTING)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_nodes_get_equal_work_with_hosting_counted() {
        const COHORTS: usize = 2520;
        for nodes in 1..=7 {
            let mut work = vec![0; nodes];
            for turn in 0..COHORTS {
                work[0] += 1;
                work[ranked(0, (1..nodes).collect(), turn, |_| 0)[0]] += 6;
            }
            assert_eq!(work, vec![7 * COHORTS / nodes; nodes]);
        }
    }

    #[test]
    fn the_hosts_turns_do_not_disturb_the_others_order() {
        let chosen = (0..100).map(|turn| ranked(0, vec![1, 2], turn, |_| 0)[0]);
        let others: Vec<_> = chosen.filter(|&node| node != 0).collect();
        assert!(others.windows(2).all(|pair| pair[0] != pair[1]), "{others:?}");
    }

    #[test]
    fn load_decides_and_the_host_is_the_last_resort() {
        let load = |node: usize| [5, 9, 0][node];
        assert_eq!(ranked(0, vec![1, 2], 0, load), [2, 0, 1]);
        assert_eq!(ranked(0, vec![1, 2], 1, load), [2, 1, 0]);
        assert!((0..100).all(|turn| ranked(0, (1..20).collect(), turn, |_| 0)[19] == 0));
    }
}
