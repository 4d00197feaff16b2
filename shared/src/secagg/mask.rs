//! A mask: AES-128-CTR keystream from a zero counter block, added to a vector or subtracted.

use aes::Aes128;
use ctr::Ctr32BE;
use ctr::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use zeroize::Zeroizing;

use crate::vector::{Segment, Sign, Vector};

pub struct Mask {
    pub key: Zeroizing<[u8; 16]>,
    pub sign: Sign,
}

impl Mask {
    /// The mask that cancels this one.
    pub fn inverse(self) -> Self {
        Self { sign: self.sign.opposite(), ..self }
    }

    pub fn applied_to(&self, mut vector: Vector) -> Vector {
        vector.segments(1 << 16).for_each(|mut segment| self.apply(&mut segment));
        vector
    }

    /// The portable implementation, which WebCrypto and the aggregator's kernels must match.
    pub fn apply(&self, segment: &mut Segment<'_>) {
        let mut cipher = Ctr32BE::<Aes128>::new((&*self.key).into(), &[0; 16].into());
        cipher.seek(segment.offset as u64);
        let mut buffer = Zeroizing::new([0; 4096]);
        let width = segment.width;
        for bytes in segment.bytes.chunks_mut(buffer.len()) {
            let keystream = &mut buffer[..bytes.len()];
            cipher.write_keystream(keystream);
            Segment { offset: 0, width, bytes }.combine(keystream, self.sign);
        }
    }
}
