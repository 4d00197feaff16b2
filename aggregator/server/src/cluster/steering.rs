//! Leads a client's next requests straight to the node that has its work, through a proxy that
//! hashes their `via` parameter. A node does not know the hash: it learns a key that leads to it
//! from the requests that arrive. A wrong key costs one forwarded request.

use std::sync::Mutex;

use covey_store::NodeRow;
use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;

use crate::lock::lock;

#[derive(Default)]
pub struct Steering {
    own: Mutex<Option<u16>>,
}

impl Steering {
    /// Notes a request that came with no node in between.
    pub fn arrived(&self, via: Option<u16>) {
        let mut own = lock(&self.own);
        *own = own.or(via);
    }

    /// The key to give a client whose request belongs on this node, unless its own did well.
    pub fn advise(&self, via: Option<u16>, was_forwarded: bool) -> Option<u16> {
        if via.is_some() && !was_forwarded {
            return None;
        }
        let mut own = lock(&self.own);
        own.take_if(|own| via == Some(*own));
        Some(own.unwrap_or_else(guess))
    }

    /// The key to give a client whose request belongs on a node that this one cannot reach. The
    /// proxy may still reach it.
    pub fn towards(node: &NodeRow, via: Option<u16>) -> u16 {
        node.via.filter(|&key| Some(key) != via).unwrap_or_else(guess)
    }

    pub(super) fn own(&self) -> Option<u16> {
        *lock(&self.own)
    }
}

/// A key that leads to any node, and teaches that node.
fn guess() -> u16 {
    UnwrapErr(SysRng).random()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_gives_out_a_key_for_as_long_as_that_leads_to_it() {
        let node = Steering::default();
        node.arrived(Some(7));
        node.arrived(Some(8));
        assert_eq!(node.advise(Some(8), false), None);
        assert_eq!(node.advise(None, false), Some(7));
        assert_eq!(node.advise(Some(9), true), Some(7));

        // The proxy's nodes have changed, and 7 now leads to another.
        node.advise(Some(7), true);
        node.arrived(Some(8));
        assert_eq!(node.advise(None, true), Some(8));
    }
}
