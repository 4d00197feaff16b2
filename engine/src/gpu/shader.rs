//! How each kernel is dispatched to a shader.

use super::launch::{
    FEED, INTEGERS, LOOKUP, LOSS, Launch, MAP, NOISE, OPTIMIZER, ROWS, STRETCH, WINDOW,
};
use super::sums::{self, Adapter, count, strided};
use crate::ir::SlidingWindow;
use crate::plan::{Kernel, Lookup, Scan};

/// Fewer threads than this leave much of even an integrated GPU idle.
const BUSY: usize = 4096;

/// Copies those of a batch's `rows` that are among the `count` from `first` on.
pub fn feed(rows: usize, width: usize, first: usize, count: usize) -> Launch {
    Launch::new(FEED, "feed", rows * width, vec![width, first, count])
}

pub fn launches(kernel: &Kernel, has_scale: bool, adapter: Adapter) -> Vec<Launch> {
    let planes =
        |w: &SlidingWindow, [height, width]: [usize; 2]| w.channels * w.images * height * width;
    // These shaders go through a row three times.
    let by_rows = |launch: Launch, len: usize| {
        let team = adapter.along(len);
        Launch { team, ..launch.looping(3 * len / team.lanes) }
    };
    vec![match *kernel {
        Kernel::Map(func, ref axes) => {
            Launch::new(MAP, "map", count(axes), strided([func as usize, 0, 0], axes))
        }
        Kernel::Copy(ref axes) => Launch::new(MAP, "copy", count(axes), strided([0; 3], axes)),
        Kernel::Reduce(reduction, ref axes) => return sums::reduce(reduction, axes, adapter),
        Kernel::Rows { func, rows, len } => {
            by_rows(Launch::new(ROWS, "rows", rows, vec![func as usize, len]), len)
        }
        Kernel::MatMul(ref product) => return sums::matmul(product, adapter),
        Kernel::Scan(Scan { func, outer, len, inner, kept }) => {
            let settings = vec![func as usize, len, inner, kept];
            Launch::new(INTEGERS, "scan", outer * inner, settings).looping(len)
        }
        Kernel::Take(ref l) => lookup("take", l.outer * l.count * l.inner, l, [0; 3]),
        Kernel::Scatter(ref lookup) => return scatter(lookup, has_scale),
        Kernel::Unfold(ref w) => {
            window("unfold", w.unfolded_shape().iter().product(), w).looping(0)
        }
        Kernel::Fold(ref w) => window("fold", planes(w, w.input), w),
        Kernel::MaxPool(ref w) => window("max_pool", planes(w, w.output), w),
        Kernel::Unpool(ref w) => {
            let spans = |axis: usize| (w.kernel[axis] * w.dilation[axis]).min(w.output[axis]);
            window("unpool", planes(w, w.input), w).looping(spans(0) * (spans(1) + 2))
        }
        Kernel::Noise { stream, len } => Launch::new(NOISE, "noise", len, vec![stream as usize]),
        Kernel::CrossEntropy { rows, classes } => {
            by_rows(Launch::new(LOSS, "cross_entropy", rows, vec![classes]), classes)
        }
        Kernel::Moments(rule, len) => Launch::new(OPTIMIZER, "moments", len, vec![rule as usize]),
        Kernel::Descend(rule, len) => Launch::new(OPTIMIZER, "descend", len, vec![rule as usize]),
    }]
}

fn lookup(entry: &'static str, items: usize, l: &Lookup, part: [usize; 3]) -> Launch {
    let settings = [&l.strides[..], &[l.len, l.inner, l.count], &part].concat();
    Launch::new(LOOKUP, entry, items, settings)
}

/// Each thread owns some entries of the table and looks at every index, so the sums need no
/// atomics and always come out the same. More owners fill a GPU, but repeat the looking.
fn scatter(l: &Lookup, has_scale: bool) -> Vec<Launch> {
    let lines = l.outer * l.inner;
    let owners = (BUSY / lines).clamp(1, l.len);
    let clear = (!has_scale).then(|| lookup("clear", lines * l.len, l, [0; 3]));
    let add = |first: usize| {
        lookup("scatter", lines * owners, l, [owners, first, l.count.min(first + STRETCH)])
    };
    clear.into_iter().chain((0..l.count).step_by(STRETCH).map(add)).collect()
}

fn window(entry: &'static str, items: usize, w: &SlidingWindow) -> Launch {
    let pairs = [w.input, w.output, w.kernel, w.stride, w.dilation, w.pad];
    Launch::new(WINDOW, entry, items, [pairs.as_flattened(), &[w.images]].concat())
        .looping(w.kernel[0] * (w.kernel[1] + 2))
}
