//! The safe way into the matrix kernels: checks every extent, then picks an instruction set.

#![allow(unsafe_code)]

use crate::simd::{Isa, Kind};
use crate::tile::{self, Finish, Matrix, Problem};
use crate::{A, B, C, GATE, Product, SCALE};

/// Inlined among the other kernels, it runs a third slower in V8.
#[inline(never)]
pub fn multiply(
    isa: Isa,
    product: &Product,
    inputs: [Option<&[f32]>; 5],
    out: &mut [f32],
    packed: &mut [f32],
) {
    let &Product { batch, m, n, k, relu, .. } = product;
    assert!(m > 0 && n > 0 && k > 0 && packed.len() >= tile::PACKED);
    for index in 0..batch {
        let matrix = |values: *const [f32], strides: [usize; 3], rows: usize, columns: usize| {
            let terms = [index, rows - 1, columns - 1].into_iter().zip(strides);
            let last =
                terms.fold(0usize, |sum, (at, by)| sum.saturating_add(at.saturating_mul(by)));
            assert!(last < values.len(), "a matrix reaches past its buffer");
            let start = values.cast::<f32>().wrapping_add(index * strides[0]);
            Matrix { start, row: strides[1], column: strides[2] }
        };
        let input = |which: usize, strides, rows, columns| {
            inputs[which].map(|values| matrix(values, strides, rows, columns))
        };
        let out = matrix(&raw mut *out, product.out, m, n);
        let scale = inputs[SCALE].map(|scale| scale[0]);
        let mut problem = Problem {
            m,
            n,
            k,
            a: input(A, product.a, m, k).expect("a product has two operands"),
            b: input(B, product.b, k, n).expect("a product has two operands"),
            finish: Finish {
                out,
                scale: scale.unwrap_or(1.0),
                addend: if scale.is_some() { Some(out) } else { input(C, product.c, m, n) },
                relu,
                gate: input(GATE, product.gate, m, n),
            },
        };
        // Vectors run along the output's rows.
        if out.column != 1 {
            problem = problem.transposed();
        }
        // SAFETY: every matrix was checked against its buffer, `out` comes from a mutable slice,
        // `packed` is long enough, and an `Isa` exists only if the processor has it.
        unsafe { solve(isa, &problem, packed.as_mut_ptr()) }
    }
}

/// The tile sizes are the largest whose sums and operands all stay in registers.
///
/// # Safety
///
/// As for [`tile::solve`].
unsafe fn solve(isa: Isa, problem: &Problem, packed: *mut f32) {
    // SAFETY: passed on to the caller.
    unsafe {
        match isa.kind() {
            #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
            Kind::Portable => tile::solve::<[f32; 4], 4, 2, 4>(problem, packed),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => solve_avx2(problem, packed),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => tile::solve::<std::arch::aarch64::float32x4_t, 8, 5, 4>(problem, packed),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Kind::Simd128 => tile::solve::<std::arch::wasm32::v128, 4, 2, 4>(problem, packed),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
unsafe fn solve_avx2(problem: &Problem, packed: *mut f32) {
    // SAFETY: passed on to the caller.
    unsafe { tile::solve::<std::arch::x86_64::__m256, 6, 2, 5>(problem, packed) }
}
