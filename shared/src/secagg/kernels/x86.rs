//! Kernels with AES-NI on one block at a time, or VAES on two (AVX2) or four (AVX-512).

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernels, fused};
use crate::secagg::mask::Mask;
use crate::vector::{Segment, Sign, Width, combine};

/// Registers in flight, enough to hide the latency of an AES round.
const LANES: usize = 8;

pub fn detect() -> Vec<Kernels> {
    let mut found = Vec::new();
    if !is_x86_feature_detected!("avx2") || !is_x86_feature_detected!("aes") {
        return found;
    }
    // SAFETY: AVX2 was detected above.
    let add = |target: &mut [u8], source: &[u8], width| unsafe { add(target, source, width) };
    if is_x86_feature_detected!("vaes") && is_x86_feature_detected!("avx512bw") {
        found.push(Kernels {
            name: "avx512-vaes",
            add,
            // SAFETY: AVX-512BW, which implies AVX-512F, AES-NI and VAES were detected above.
            mask: |mask, segment| unsafe { mask_avx512(mask, segment) },
        });
    }
    if is_x86_feature_detected!("vaes") {
        found.push(Kernels {
            name: "avx2-vaes",
            add,
            // SAFETY: AVX2, AES-NI and VAES were detected above.
            mask: |mask, segment| unsafe { mask_vaes(mask, segment) },
        });
    }
    found.push(Kernels {
        name: "avx2-aesni",
        add,
        // SAFETY: AVX2 and AES-NI were detected above.
        mask: |mask, segment| unsafe { mask_aesni(mask, segment) },
    });
    found
}

#[target_feature(enable = "avx2")]
fn add(target: &mut [u8], source: &[u8], width: Width) {
    combine(target, source, width, Sign::Plus);
}

#[target_feature(enable = "avx2,aes")]
fn round_keys(mask: &Mask) -> [__m128i; 11] {
    // With four equal columns ShiftRows does nothing, so a last round with a zero key is SubWord.
    let sub_word = |word| {
        _mm_cvtsi128_si32(_mm_aesenclast_si128(_mm_set1_epi32(word as i32), _mm_setzero_si128()))
            as u32
    };
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute::<[[u32; 4]; 11], [__m128i; 11]>(fused::round_keys(&mask.key, sub_word)) }
}

/// Shuffles a counter in the lowest word to the last four bytes, big-endian, and zeroes the rest.
#[target_feature(enable = "avx2")]
fn counter_order() -> __m128i {
    _mm_set_epi32(0x0001_0203, -1, -1, -1)
}

#[target_feature(enable = "avx2,aes")]
fn mask_aesni(mask: &Mask, segment: &mut Segment<'_>) {
    let keys = round_keys(mask);
    fused::apply(segment, mask.sign, |block| {
        let mut state = [_mm_set1_epi32(block as i32); LANES];
        for (i, lane) in (0..).zip(&mut state) {
            let counter =
                _mm_shuffle_epi8(_mm_add_epi32(*lane, _mm_set1_epi32(i)), counter_order());
            *lane = _mm_xor_si128(counter, keys[0]);
        }
        for key in &keys[1..10] {
            state.iter_mut().for_each(|lane| *lane = _mm_aesenc_si128(*lane, *key));
        }
        state.iter_mut().for_each(|lane| *lane = _mm_aesenclast_si128(*lane, keys[10]));
        // SAFETY: the types have one size, and any bits are valid in both.
        unsafe { transmute::<[__m128i; LANES], [u8; 16 * LANES]>(state) }
    });
}

#[target_feature(enable = "avx2,aes,vaes")]
fn mask_vaes(mask: &Mask, segment: &mut Segment<'_>) {
    let keys = round_keys(mask).map(|key| _mm256_broadcastsi128_si256(key));
    let order = _mm256_broadcastsi128_si256(counter_order());
    fused::apply(segment, mask.sign, |block| {
        let mut state = [_mm256_set1_epi32(block as i32); LANES];
        for (i, lane) in (0..).zip(&mut state) {
            let ahead = _mm256_set_epi32(0, 0, 0, 2 * i + 1, 0, 0, 0, 2 * i);
            *lane = _mm256_xor_si256(
                _mm256_shuffle_epi8(_mm256_add_epi32(*lane, ahead), order),
                keys[0],
            );
        }
        for key in &keys[1..10] {
            state.iter_mut().for_each(|lane| *lane = _mm256_aesenc_epi128(*lane, *key));
        }
        state.iter_mut().for_each(|lane| *lane = _mm256_aesenclast_epi128(*lane, keys[10]));
        // SAFETY: the types have one size, and any bits are valid in both.
        unsafe { transmute::<[__m256i; LANES], [u8; 32 * LANES]>(state) }
    });
}

/// With 32 registers, the round keys stay in them too.
#[target_feature(enable = "avx512bw,aes,vaes")]
fn mask_avx512(mask: &Mask, segment: &mut Segment<'_>) {
    let keys = round_keys(mask).map(|key| _mm512_broadcast_i32x4(key));
    let order = _mm512_broadcast_i32x4(counter_order());
    let ahead = _mm512_set_epi64(0, 3, 0, 2, 0, 1, 0, 0);
    fused::apply(segment, mask.sign, |block| {
        let mut state = [_mm512_add_epi32(_mm512_set1_epi32(block as i32), ahead); LANES];
        for (i, lane) in (0..).zip(&mut state) {
            let counters = _mm512_add_epi32(*lane, _mm512_set1_epi32(4 * i));
            *lane = _mm512_xor_si512(_mm512_shuffle_epi8(counters, order), keys[0]);
        }
        for key in &keys[1..10] {
            state.iter_mut().for_each(|lane| *lane = _mm512_aesenc_epi128(*lane, *key));
        }
        state.iter_mut().for_each(|lane| *lane = _mm512_aesenclast_epi128(*lane, keys[10]));
        // SAFETY: the types have one size, and any bits are valid in both.
        unsafe { transmute::<[__m512i; LANES], [u8; 64 * LANES]>(state) }
    });
}
