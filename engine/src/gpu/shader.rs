//! The compute shaders, and how each kernel is dispatched to one.

use crate::ir::{Reduction, SlidingWindow};
use crate::plan::{Axis, Kernel, Lookup, Product, Scan};

/// The threads of a workgroup, as in `common.wgsl`.
const THREADS: usize = 64;
/// WebGPU's limit on each side of a dispatch.
const MOST_GROUPS: usize = 65_535;
/// Lavapipe ends a thread's loops after 65,535 turns in all, without an error. This leaves room
/// for the short loops that [`Launch::turns`] does not count.
pub const MOST_TURNS: usize = 60_000;
/// Fewer threads than this leave much of even an integrated GPU idle.
const BUSY: usize = 4096;
/// The most values that one thread of a reduction or a scatter visits in one dispatch.
const STRETCH: usize = 4096;

/// Joins files of `shaders/`, as `build.rs` has shortened them.
macro_rules! source {
    (@ $file:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/", $file))
    };
    ($($file:literal)*) => {
        concat!(source!(@ "common.wgsl"), $(source!(@ $file)),*)
    };
}

static FEED: &str = source!("feed.wgsl");
static INTEGERS: &str = source!("integers.wgsl");
static LOOKUP: &str = source!("lookup.wgsl");
static LOSS: &str = source!("loss.wgsl");
static MAP: &str = source!("strided.wgsl" "map.wgsl");
static MATMUL: &str = source!("matmul.wgsl");
static NOISE: &str = source!("noise.wgsl");
static OPTIMIZER: &str = source!("optimizer.wgsl");
static REDUCE: &str = source!("strided.wgsl" "reduce.wgsl");
static ROWS: &str = source!("rows.wgsl");
static WINDOW: &str = source!("window.wgsl");

/// One dispatch, without its buffers.
pub struct Launch {
    pub source: &'static str,
    /// No two shaders have an entry point of the same name.
    pub entry: &'static str,
    pub items: usize,
    items_per_group: usize,
    /// The fields of the shader's `Settings`, after its `Places`.
    pub settings: Vec<usize>,
    /// How often a thread goes round its loops, where nothing else keeps that small.
    pub turns: usize,
}

impl Launch {
    fn new(source: &'static str, entry: &'static str, items: usize, settings: Vec<usize>) -> Self {
        Self { source, entry, items, items_per_group: THREADS, settings, turns: 0 }
    }

    /// For an entry point that gives each item a workgroup, not a thread.
    fn in_groups(self) -> Self {
        Self { items_per_group: 1, ..self }
    }

    fn looping(self, turns: usize) -> Self {
        Self { turns, ..self }
    }

    pub fn grid(&self) -> [u32; 2] {
        let groups = self.items.div_ceil(self.items_per_group);
        let height = groups.div_ceil(MOST_GROUPS);
        [groups.div_ceil(height) as u32, height as u32]
    }

    /// Copies those of a batch's `rows` that are among the `count` from `first` on.
    pub fn feed(rows: usize, width: usize, first: usize, count: usize) -> Self {
        Self::new(FEED, "feed", rows * width, vec![width, first, count])
    }

    /// Sharing work within a workgroup pays only on hardware: a software adapter has few threads
    /// to fill, and emulates barriers slowly.
    pub fn of(kernel: &Kernel, has_scale: bool, is_hardware: bool) -> Vec<Self> {
        let planes =
            |w: &SlidingWindow, [height, width]: [usize; 2]| w.channels * w.images * height * width;
        vec![match *kernel {
            Kernel::Map(func, ref axes) => {
                Self::new(MAP, "map", count(axes), strided([func as usize, 0, 0, 0], axes))
            }
            Kernel::Copy(ref axes) => Self::new(MAP, "copy", count(axes), strided([0; 4], axes)),
            Kernel::Reduce(reduction, ref axes) => return reduce(reduction, axes),
            Kernel::Rows { func, rows, len } => {
                Self::new(ROWS, "rows", rows, vec![func as usize, len]).looping(3 * len)
            }
            Kernel::MatMul(ref product) => matmul(product, is_hardware),
            Kernel::Scan(Scan { func, outer, len, inner, kept }) => {
                let settings = vec![func as usize, len, inner, kept];
                Self::new(INTEGERS, "scan", outer * inner, settings).looping(len)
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
            Kernel::Noise { stream, len } => Self::new(NOISE, "noise", len, vec![stream as usize]),
            Kernel::CrossEntropy { rows, classes } if classes < 4 * THREADS => {
                Self::new(LOSS, "cross_entropy", rows, vec![classes])
            }
            Kernel::CrossEntropy { rows, classes } => {
                let launch = Self::new(LOSS, "cross_entropy_long", rows, vec![classes]);
                launch.in_groups().looping(3 * classes / THREADS)
            }
            Kernel::Moments(rule, len) => Self::new(OPTIMIZER, "moments", len, vec![rule as usize]),
            Kernel::Descend(rule, len) => Self::new(OPTIMIZER, "descend", len, vec![rule as usize]),
        }]
    }
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

fn strided([operation, kept, first, end]: [usize; 4], axes: &[Axis]) -> Vec<usize> {
    let header = [operation, axes.len(), kept, first, end, 0, 0, 0];
    let axes = axes.iter().flat_map(|&Axis { len, strides }| [len, strides[0], strides[1], 0]);
    header.into_iter().chain(axes).collect()
}

/// A long reduction takes several dispatches, each of which goes on from the last.
fn reduce(reduction: Reduction, axes: &[Axis]) -> Vec<Launch> {
    let (kept, reduced): (Vec<Axis>, Vec<Axis>) =
        axes.iter().partition(|axis| axis.strides[1] != 0);
    let (total, axes) = (count(&reduced), [&kept[..], &reduced].concat());
    let launch = |first: usize| {
        let end = total.min(first + STRETCH * THREADS);
        let header = [usize::from(reduction == Reduction::Max), kept.len(), first, end];
        if end - first >= 4 * THREADS {
            Launch::new(REDUCE, "reduce_long", count(&kept), strided(header, &axes)).in_groups()
        } else {
            Launch::new(REDUCE, "reduce", count(&kept), strided(header, &axes))
        }
    };
    (0..total).step_by(STRETCH * THREADS).map(launch).collect()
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

fn matmul(product: &Product, is_hardware: bool) -> Launch {
    let &Product { batch, m, n, k, a, b, c, gate, out, relu } = product;
    let strides = [a, b, c, gate, out].into_iter().flat_map(|[x, y, z]| [x, y, z, 0]);
    let settings = [m, n, k, usize::from(relu)].into_iter().chain(strides).collect();
    let squares = |side: usize| batch * m.div_ceil(side) * n.div_ceil(side);
    if k > MOST_TURNS / 2 || (is_hardware && squares(4) < BUSY && k >= 2 * THREADS) {
        Launch::new(MATMUL, "split", squares(4), settings).in_groups().looping(k / THREADS)
    } else if is_hardware && m.min(n) >= 32 && k >= 16 {
        Launch::new(MATMUL, "tiled", squares(32), settings).in_groups()
    } else {
        Launch::new(MATMUL, "direct", squares(4), settings)
    }
}

fn window(entry: &'static str, items: usize, w: &SlidingWindow) -> Launch {
    let pairs = [w.input, w.output, w.kernel, w.stride, w.dilation, w.pad];
    Launch::new(WINDOW, entry, items, [pairs.as_flattened(), &[w.images]].concat())
        .looping(w.kernel[0] * (w.kernel[1] + 2))
}
