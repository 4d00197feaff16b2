//! The compute shaders, and how each kernel is dispatched to one.

use crate::ir::{Reduction, Window};
use crate::plan::{Axis, Kernel, Product};

/// The threads of a workgroup, as in `common.wgsl`.
const THREADS: usize = 64;
/// WebGPU's limit on each side of a dispatch.
const MOST_GROUPS: usize = 65_535;

macro_rules! source {
    ($file:literal) => {
        concat!(include_str!("shaders/common.wgsl"), include_str!(concat!("shaders/", $file)))
    };
}

static ELEMENTWISE: &str = source!("elementwise.wgsl");
static FEED: &str = source!("feed.wgsl");
static LOSS: &str = source!("loss.wgsl");
static MATMUL: &str = source!("matmul.wgsl");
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
}

impl Launch {
    fn new(source: &'static str, entry: &'static str, items: usize, settings: Vec<usize>) -> Self {
        Self { source, entry, items, items_per_group: THREADS, settings }
    }

    /// For an entry point that gives each item a workgroup, not a thread.
    fn in_groups(self) -> Self {
        Self { items_per_group: 1, ..self }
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
    pub fn of(kernel: &Kernel, is_hardware: bool) -> Self {
        let planes =
            |w: &Window, [height, width]: [usize; 2]| w.channels * w.images * height * width;
        match kernel {
            Kernel::Map(func, axes) => {
                let settings = strided([*func as usize, axes.len(), 0, 0], axes);
                Self::new(ELEMENTWISE, "map", count(axes), settings)
            }
            Kernel::Reduce(reduction, axes) => reduce(*reduction, axes),
            Kernel::MatMul(product) => matmul(product, is_hardware),
            Kernel::Unfold(w) => window("unfold", w.unfolded_shape().iter().product(), w),
            Kernel::Fold(w) => window("fold", planes(w, w.input), w),
            Kernel::MaxPool(w) => window("max_pool", planes(w, w.output), w),
            Kernel::Unpool(w) => window("unpool", planes(w, w.input), w),
            Kernel::CrossEntropy { rows, classes } => {
                Self::new(LOSS, "cross_entropy", *rows, vec![*classes])
            }
        }
    }
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

fn strided(header: [usize; 4], axes: &[Axis]) -> Vec<usize> {
    let axes = axes.iter().flat_map(|&Axis { len, strides }| [len, strides[0], strides[1], 0]);
    header.into_iter().chain(axes).collect()
}

fn reduce(reduction: Reduction, axes: &[Axis]) -> Launch {
    let (kept, reduced): (Vec<Axis>, Vec<Axis>) =
        axes.iter().partition(|axis| axis.strides[1] != 0);
    let header =
        [usize::from(reduction == Reduction::Max), axes.len(), kept.len(), count(&reduced)];
    let settings = strided(header, &[&kept[..], &reduced].concat());
    if count(&reduced) >= 4 * THREADS {
        Launch::new(ELEMENTWISE, "reduce_long", count(&kept), settings).in_groups()
    } else {
        Launch::new(ELEMENTWISE, "reduce", count(&kept), settings)
    }
}

fn matmul(product: &Product, is_hardware: bool) -> Launch {
    /// Fewer threads than this leave much of even an integrated GPU idle.
    const BUSY: usize = 4096;
    /// Lavapipe ends a thread's loops after 65,535 turns in all, without an error.
    const LONGEST_LOOP: usize = 1 << 15;

    let &Product { batch, m, n, k, a, b, c, gate, out, relu } = product;
    let strides = [a, b, c, gate, out].into_iter().flat_map(|[x, y, z]| [x, y, z, 0]);
    let settings = [m, n, k, usize::from(relu)].into_iter().chain(strides).collect();
    let squares = |side: usize| batch * m.div_ceil(side) * n.div_ceil(side);
    if k > LONGEST_LOOP || (is_hardware && squares(4) < BUSY && k >= 2 * THREADS) {
        Launch::new(MATMUL, "split", squares(4), settings).in_groups()
    } else if is_hardware && m.min(n) >= 32 && k >= 16 {
        Launch::new(MATMUL, "tiled", squares(32), settings).in_groups()
    } else {
        Launch::new(MATMUL, "direct", squares(4), settings)
    }
}

fn window(entry: &'static str, items: usize, w: &Window) -> Launch {
    let pairs = [w.input, w.output, w.kernel, w.stride, w.dilation, w.pad];
    Launch::new(WINDOW, entry, items, [pairs.as_flattened(), &[w.images]].concat())
}
