//! NEON kernels with the ARMv8 AES instructions.

#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::mem::transmute;

use super::fused;
use super::portable::{Kernels, PORTABLE};
use crate::secagg::mask::Mask;
use crate::vector::Segment;

/// Registers in flight, enough to hide the latency of an AES round.
const LANES: usize = 8;

/// Every aarch64 processor has NEON, so the portable addition is compiled to it already.
pub fn detect() -> Option<Kernels> {
    let usable = std::arch::is_aarch64_feature_detected!("aes") && cfg!(target_endian = "little");
    usable.then_some(Kernels {
        name: "neon-aes",
        // SAFETY: the kernel is only handed out if the AES instructions were detected.
        mask: |mask, segment| unsafe { mask_neon(mask, segment) },
        ..PORTABLE
    })
}

#[target_feature(enable = "neon,aes")]
fn mask_neon(mask: &Mask, segment: &mut Segment<'_>) {
    // With four equal columns ShiftRows does nothing, so AESE with a zero key is SubWord.
    let sub_word = |word| {
        let state = vaeseq_u8(vreinterpretq_u8_u32(vdupq_n_u32(word)), vdupq_n_u8(0));
        vgetq_lane_u32::<0>(vreinterpretq_u32_u8(state))
    };
    // SAFETY: the types have one size, and any bits are valid in both.
    let keys = unsafe {
        transmute::<[[u32; 4]; 11], [uint8x16_t; 11]>(fused::round_keys(&mask.key, sub_word))
    };
    fused::apply(segment, mask.sign, |block| {
        let mut state = [vdupq_n_u8(0); LANES];
        for (counter, lane) in (block..).zip(&mut state) {
            *lane = vreinterpretq_u8_u32(vsetq_lane_u32::<3>(counter.swap_bytes(), vdupq_n_u32(0)));
        }
        for key in &keys[..9] {
            state.iter_mut().for_each(|lane| *lane = vaesmcq_u8(vaeseq_u8(*lane, *key)));
        }
        state.iter_mut().for_each(|lane| *lane = veorq_u8(vaeseq_u8(*lane, keys[9]), keys[10]));
        // SAFETY: the types have one size, and any bits are valid in both.
        unsafe { transmute::<[uint8x16_t; LANES], [u8; 16 * LANES]>(state) }
    });
}
