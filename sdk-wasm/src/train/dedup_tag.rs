//! The dedup tags by which the aggregator counts a client once for a version, or in a window.

use covey_shared::evaluation::DedupTag;
use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;

use super::device::Device;

const RECORD: &str = "device";

impl Device<'_> {
    pub async fn dedup_tag(self, version: Option<u32>) -> Option<DedupTag> {
        let secret = self.secret().await;
        version.map(|version| DedupTag::new(&secret, self.task, version))
    }

    /// Where storage is denied, as a browser may, the secret lasts as long as the client.
    async fn secret(self) -> Vec<u8> {
        let Self { client, task, is_device } = self;
        let is_missing = is_device
            && match client.device_state.read(task, RECORD).await {
                Ok(Some(stored)) => return stored,
                // One that cannot be read just now must not be replaced.
                read => read.is_ok(),
            };
        let draw = || UnwrapErr(SysRng).random::<[u8; 32]>().to_vec();
        let secret = client.remember(task, |memory| memory.secret.get_or_insert_with(draw).clone());
        if is_missing {
            let _ = client.device_state.write(task, RECORD, secret.clone()).await;
        }
        secret
    }
}
