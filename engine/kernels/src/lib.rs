//! The CPU's kernels. They are a crate apart from the engine so that the wasm module can have
//! them built for speed, and the code that imports and plans a model built for size.

mod elementwise;
mod func;
pub mod integers;
mod kernel;
mod lookup;
mod matmul;
mod optimizer;
mod rows;
mod simd;
mod tile;
mod window;

pub use func::Func;
pub use integers::Scan;
pub use kernel::*;
pub use simd::Isa;
pub use tile::PACKED;

/// The slices may run on past their tensors. Inlined, it would be built for size like its caller.
#[inline(never)]
pub fn execute(
    kernel: &Kernel,
    inputs: [Option<&[f32]>; 5],
    out: &mut [f32],
    isa: Isa,
    packed: &mut [f32],
) {
    let [a, b, c] = [A, B, C].map(|input| inputs[input].unwrap_or_default());
    let scale = inputs[SCALE].map(|scale| scale[0]);
    match kernel {
        Kernel::Map(func, axes) => elementwise::map(*func, axes, a, b, out),
        Kernel::Reduce(reduction, axes) => elementwise::reduce(*reduction, axes, a, scale, out),
        Kernel::Copy(axes) => elementwise::copy(axes, a, out),
        Kernel::Noise { stream, len } => elementwise::noise(*stream, a, &mut out[..*len]),
        Kernel::Rows { func, rows, len } => rows::apply(*func, *len, [&a[..rows * len], b, c], out),
        Kernel::MatMul(product) => matmul::multiply(isa, product, inputs, out, packed),
        Kernel::Scan(scan) => integers::scan(scan, a, out),
        Kernel::Take(lookup) => lookup::take(lookup, a, b, out),
        Kernel::Scatter(lookup) => lookup::scatter(lookup, a, b, scale, out),
        Kernel::Unfold(window) => window::unfold(window, a, out),
        Kernel::Fold(window) => window::fold(window, a, out),
        Kernel::MaxPool(window) => window::max_pool(window, a, out),
        Kernel::Unpool(window) => window::unpool(window, a, b, out),
        Kernel::CrossEntropy { rows, classes } => {
            rows::cross_entropy(*classes, a, &b[..*rows], c, out);
        }
        Kernel::Moments(rule, len) => optimizer::moments(*rule, &a[..*len], b, c, out),
        Kernel::Descend(rule, len) => optimizer::descend(*rule, a, c, &mut out[..*len]),
    }
}
