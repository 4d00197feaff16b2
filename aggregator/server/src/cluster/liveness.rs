//! Judges which nodes have lost their leases, without comparing clocks.
//!
//! A node is silent for as long as this one sees its beat stand still. Time in which this one could
//! not beat either does not count, so an outage of the database costs nobody a lease.

use std::collections::HashMap;
use std::time::Duration;

use covey_store::{NodeId, NodeRow};

#[derive(Default)]
pub struct Liveness {
    /// Each node's last beat, and for how long it has stood.
    seen: HashMap<NodeId, (i64, Duration)>,
}

impl Liveness {
    /// `elapsed` is the time since the last call, in which this node reached the database.
    pub fn observe<'a>(&mut self, nodes: &'a [NodeRow], elapsed: Duration) -> Vec<&'a NodeRow> {
        let silence = |node: &NodeRow| match self.seen.get(&node.id) {
            // A long gap may be this node's own pause, or one that all nodes shared.
            Some(&(beat, silence)) if beat == node.beat => silence + elapsed.min(node.lease / 4),
            _ => Duration::ZERO,
        };
        self.seen =
            nodes.iter().map(|node| (node.id.clone(), (node.beat, silence(node)))).collect();
        nodes.iter().filter(|node| self.seen[&node.id].1 >= node.lease).collect()
    }

    pub fn reset(&mut self) {
        self.seen.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn node(beat: i64) -> [NodeRow; 1] {
        let (url, started, release) = Default::default();
        let (id, lease) = (NodeId::random(), 8 * SECOND);
        [NodeRow { id, url, leaving: false, beat, lease, started, release, via: None }]
    }

    /// How many observations it takes to find the node silent.
    fn patience(liveness: &mut Liveness, node: &[NodeRow], gap: Duration) -> Option<usize> {
        (1..100).find(|_| !liveness.observe(node, gap).is_empty())
    }

    #[test]
    fn a_lease_runs_from_the_last_beat_that_was_seen() {
        let (mut liveness, mut node) = (Liveness::default(), node(0));
        assert!((0..7).all(|_| liveness.observe(&node, SECOND).is_empty()));
        node[0].beat += 1;
        assert_eq!(patience(&mut liveness, &node, SECOND), Some(9));
    }

    #[test]
    fn an_outage_or_a_pause_of_the_observer_expels_nobody() {
        let (mut liveness, node) = (Liveness::default(), node(0));
        assert!((0..8).all(|_| liveness.observe(&node, SECOND).is_empty()));
        liveness.reset();
        assert_eq!(patience(&mut liveness, &node, 3600 * SECOND), Some(5));
    }
}
