//! Limits the rate of each address's requests, in a fixed amount of memory.

use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::capacity::Caller;

/// Addresses that hash alike share an allowance. The hash is keyed, so nobody can choose with whom.
const BUCKETS: usize = 1 << 16;
/// An address that has been quiet may send this long a time's requests at once.
const BURST: Duration = Duration::from_secs(2);

pub struct RateLimit {
    /// For each bucket, the time until which its requests have used its allowance, in nanoseconds.
    used_until: Vec<AtomicU64>,
    hasher: RandomState,
    epoch: Instant,
}

impl RateLimit {
    pub fn new() -> Self {
        let used_until = (0..BUCKETS).map(|_| AtomicU64::new(0)).collect();
        Self { used_until, hasher: RandomState::new(), epoch: Instant::now() }
    }

    /// Counts a request, if it is allowed. Each kind of caller has an allowance of its own.
    pub fn allows(&self, address: IpAddr, caller: Caller, per_second: u32, now: Instant) -> bool {
        self.allows_key((network(address), caller), per_second, now)
    }

    /// For a caller that is known by something other than its address.
    pub fn allows_key(&self, key: impl Hash, per_second: u32, now: Instant) -> bool {
        let bucket = self.hasher.hash_one(key) as usize % BUCKETS;
        let now = (now - self.epoch).as_nanos() as u64;
        let cost = 1_000_000_000 / u64::from(per_second);
        let spend = |until: u64| {
            Some(until.max(now) + cost).filter(|until| until - now <= BURST.as_nanos() as u64)
        };
        self.used_until[bucket].fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok()
    }
}

/// One IPv6 host commonly has a whole /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_burst_and_then_the_rate() {
        let limit = RateLimit::new();
        let allowed = |millis| {
            let now = limit.epoch + Duration::from_millis(millis);
            (0..100)
                .filter(|_| limit.allows([127, 0, 0, 1].into(), Caller::Public, 10, now))
                .count()
        };
        assert_eq!([0, 99, 100, 600, 60_000].map(allowed), [20, 0, 1, 5, 20]);
    }

    #[test]
    fn one_address_does_not_use_the_allowance_of_others() {
        let limit = RateLimit::new();
        let allows = |host| limit.allows([127, 0, 0, host].into(), Caller::Public, 1, limit.epoch);
        assert_eq!([1; 3].map(allows), [true, true, false]);
        // A few may share its bucket by chance.
        assert!((2..102).filter(|&host| allows(host)).count() >= 95);
    }

    #[test]
    fn a_host_is_one_network_however_it_is_written() {
        let of = |text: &str| network(text.parse().unwrap());
        assert_eq!(of("2001:db8:0:1::1"), of("2001:db8:0:1:ffff::2"));
        assert_ne!(of("2001:db8:0:1::1"), of("2001:db8:0:2::1"));
        assert_eq!(of("::ffff:192.0.2.1"), of("192.0.2.1"));
        assert_ne!(of("::ffff:192.0.2.1"), of("::ffff:192.0.2.2"));
    }
}
