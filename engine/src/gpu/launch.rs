//! The compute shaders, and what one dispatch of a shader needs apart from its buffers.

/// The threads of a workgroup, as in `common.wgsl`.
pub const THREADS: usize = 256;
/// WebGPU's limit on each side of a dispatch.
const MOST_GROUPS: usize = 65_535;
/// Lavapipe ends a thread's loops after 65,535 turns in all, without an error. This leaves room
/// for the short loops that [`Launch::turns`] does not count.
pub const MOST_TURNS: usize = 60_000;
/// The most values that one thread of a sum or a scatter visits in one dispatch.
pub const STRETCH: usize = 4096;

/// Joins files of `shaders/`, as `build.rs` has shortened them.
macro_rules! source {
    (@ $file:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/", $file))
    };
    ($($file:literal)*) => {
        concat!(source!(@ "common.wgsl"), $(source!(@ $file)),*)
    };
}

pub static FEED: &str = source!("feed.wgsl");
pub static INTEGERS: &str = source!("integers.wgsl");
pub static LOOKUP: &str = source!("lookup.wgsl");
pub static LOSS: &str = source!("team.wgsl" "loss.wgsl");
pub static MAP: &str = source!("strided.wgsl" "map.wgsl");
pub static MATMUL: &str = source!("team.wgsl" "matmul.wgsl" "tiled.wgsl");
pub static NOISE: &str = source!("noise.wgsl");
pub static OPTIMIZER: &str = source!("optimizer.wgsl");
pub static REDUCE: &str = source!("strided.wgsl" "team.wgsl" "reduce.wgsl");
pub static ROWS: &str = source!("team.wgsl" "rows.wgsl");
pub static WINDOW: &str = source!("window.wgsl");

/// The threads of a workgroup that share one item, as in `team.wgsl`.
#[derive(Clone, Copy)]
pub struct Team {
    /// A power of two.
    pub lanes: usize,
    pub apart: usize,
}

/// A long sum, cut into `count` parts of `span` terms.
#[derive(Clone, Copy)]
pub struct Parts {
    pub count: usize,
    pub span: usize,
}

impl Parts {
    /// At most `wanted` parts, each but the last a whole number of `step`s.
    pub fn new(terms: usize, wanted: usize, step: usize) -> Self {
        let span = terms.div_ceil(wanted.max(1)).next_multiple_of(step).max(1);
        Self { count: terms.div_ceil(span).max(1), span }
    }
}

/// A sum in parts takes two dispatches, between which the parts lie in a buffer of the program's.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Only,
    /// Writes this many values, from the call's `a` and `b` alone.
    First(usize),
    /// Reads those values as its `a`.
    Second,
}

/// One dispatch, without its buffers.
pub struct Launch {
    pub source: &'static str,
    /// No two shaders have an entry point of the same name.
    pub entry: &'static str,
    /// The shader's constant `SIDE`, for each value of which it is compiled anew.
    pub side: usize,
    pub items: usize,
    pub team: Team,
    pub parts: Parts,
    pub stage: Stage,
    /// Whether the shader takes the call's `a` as its `b`, and the reverse.
    pub swaps: bool,
    /// The fields of the shader's `Settings`, after its `Places`.
    pub settings: Vec<usize>,
    /// How often a thread goes round its loops, where nothing else keeps that small.
    pub turns: usize,
}

impl Launch {
    /// With a thread for each item.
    pub fn new(
        source: &'static str,
        entry: &'static str,
        items: usize,
        settings: Vec<usize>,
    ) -> Self {
        let (team, stage) = (Team { lanes: 1, apart: 1 }, Stage::Only);
        let parts = Parts { count: 1, span: 0 };
        Self { source, entry, side: 8, items, team, parts, stage, swaps: false, settings, turns: 0 }
    }

    pub fn looping(self, turns: usize) -> Self {
        Self { turns, ..self }
    }

    pub fn grid(&self) -> [u32; 2] {
        let groups = self.items.div_ceil(THREADS / self.team.lanes);
        let height = groups.div_ceil(MOST_GROUPS);
        [groups.div_ceil(height) as u32, height as u32]
    }
}
