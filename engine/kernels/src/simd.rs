//! A vector of `f32` for each instruction set, and the choice among them.

#![allow(unsafe_code)]

/// An instruction set. A value exists only if this processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Left out of wasm with SIMD, where it would only add to the download.
    #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    Simd128,
}

impl Isa {
    /// What this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"))
                .then_some(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            std::arch::is_aarch64_feature_detected!("neon").then_some(Kind::Neon),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Some(Kind::Simd128),
            #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
            Some(Kind::Portable),
        ];
        kinds.into_iter().flatten().map(Self)
    }

    pub fn best() -> Self {
        Self::available().next().expect("every target has an instruction set")
    }

    pub(super) fn kind(self) -> Kind {
        self.0
    }
}

/// # Safety
///
/// Every function needs the processor to have the type's instructions. A pointer must be valid
/// for `LANES` values, and need not be aligned.
pub trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// Keeps NaN.
    unsafe fn relu(self) -> Self;
    /// 0 where `gate` is at most 0.
    unsafe fn gate(self, gate: Self) -> Self;
    unsafe fn sum(self) -> f32;
}

/// Implements [`Vector`] from one expression for each function.
macro_rules! vector {
    ($type:ty, $lanes:literal, $(fn $name:ident($($args:tt)*) $(-> $result:ty)? $body:block)*) => {
        impl super::Vector for $type {
            const LANES: usize = $lanes;

            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($args)*) $(-> $result)? {
                    // SAFETY: the trait's contract covers the instructions and the pointers.
                    unsafe { $body }
                }
            )*
        }
    };
}

#[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
mod portable {
    use std::array::from_fn;

    use crate::Func;

    vector! {
        [f32; 4], 4,
        fn splat(value: f32) -> Self { [value; 4] }
        fn load(from: *const f32) -> Self { from.cast::<Self>().read() }
        fn store(self, to: *mut f32) { to.cast::<Self>().write(self) }
        fn add_product(self, a: Self, b: Self) -> Self { from_fn(|i| self[i] + a[i] * b[i]) }
        fn relu(self) -> Self { from_fn(|i| Func::Relu.apply(self[i], 0.0)) }
        fn gate(self, gate: Self) -> Self { from_fn(|i| Func::Gate.apply(self[i], gate[i])) }
        fn sum(self) -> f32 { (self[0] + self[2]) + (self[1] + self[3]) }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    vector! {
        __m256, 8,
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> Self { _mm256_loadu_ps(from) }
        fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self) }
        fn add_product(self, a: Self, b: Self) -> Self { _mm256_fmadd_ps(a, b, self) }
        // The instruction gives its second operand if either is NaN.
        fn relu(self) -> Self { _mm256_max_ps(_mm256_setzero_ps(), self) }
        fn gate(self, gate: Self) -> Self {
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(gate, _mm256_setzero_ps()), self)
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    vector! {
        float32x4_t, 4,
        fn splat(value: f32) -> Self { vdupq_n_f32(value) }
        fn load(from: *const f32) -> Self { vld1q_f32(from) }
        fn store(self, to: *mut f32) { vst1q_f32(to, self) }
        fn add_product(self, a: Self, b: Self) -> Self { vfmaq_f32(self, a, b) }
        fn relu(self) -> Self { vmaxq_f32(self, vdupq_n_f32(0.0)) }
        fn gate(self, gate: Self) -> Self { vbslq_f32(vclezq_f32(gate), vdupq_n_f32(0.0), self) }
        fn sum(self) -> f32 { vaddvq_f32(self) }
    }
}

#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128 {
    use std::arch::wasm32::*;

    vector! {
        v128, 4,
        fn splat(value: f32) -> Self { f32x4_splat(value) }
        fn load(from: *const f32) -> Self { v128_load(from.cast()) }
        fn store(self, to: *mut f32) { v128_store(to.cast(), self) }
        fn add_product(self, a: Self, b: Self) -> Self { f32x4_add(self, f32x4_mul(a, b)) }
        // The instruction gives its first operand if either is NaN.
        fn relu(self) -> Self { f32x4_pmax(self, f32x4_splat(0.0)) }
        fn gate(self, gate: Self) -> Self { v128_andnot(self, f32x4_le(gate, f32x4_splat(0.0))) }
        fn sum(self) -> f32 {
            let two = f32x4_add(self, i32x4_shuffle::<2, 3, 0, 1>(self, self));
            f32x4_extract_lane::<0>(two) + f32x4_extract_lane::<1>(two)
        }
    }
}
