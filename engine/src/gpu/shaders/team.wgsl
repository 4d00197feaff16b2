// A team is the threads of a workgroup that share one item, such as a row or a sum. Each takes
// every `lanes`th value, and then they pool what they found.

// All of a workgroup's threads must reach its barriers. So a thread past the last item repeats
// that item, and writes nothing.
struct Worker {
    thread: u32,
    lane: u32,
    item: u32,
    writes: bool,
}

fn worker(grid: Grid, thread: u32) -> Worker {
    let team = thread / (s.at.apart * s.at.lanes) * s.at.apart + thread % s.at.apart;
    let item = group_index(grid) * (THREADS / s.at.lanes) + team;
    return Worker(thread, thread / s.at.apart % s.at.lanes, min(item, s.at.items - 1u), item < s.at.items);
}

// Adds two pairs of sums.
const SUM = 0u;
// Of two values, each with its position, takes the first of the largest. NaN beats everything.
const MAX = 1u;

fn combine(how: u32, x: vec2f, y: vec2f) -> vec2f {
    if how == SUM {
        return x + y;
    }
    let wins = y.x > x.x || (y.x == x.x && y.y < x.y);
    return select(x, y, is_nan(y.x) || (wins && !is_nan(x.x)));
}

// What a thread has before its first value.
fn neutral(how: u32) -> vec2f {
    return select(vec2f(minus_infinity(s.at), 0x1p30f), vec2f(), how == SUM);
}

var<workgroup> pooled: array<vec2f, THREADS>;

// Combines the team's values, in an order that is always the same, and gives each thread the result.
fn pool(how: u32, me: Worker, value: vec2f) -> vec2f {
    if s.at.lanes == 1u {
        return value;
    }
    pooled[me.thread] = value;
    workgroupBarrier();
    for (var gap = s.at.lanes / 2u; gap > 0u; gap /= 2u) {
        if me.lane < gap {
            pooled[me.thread] = combine(how, pooled[me.thread], pooled[me.thread + gap * s.at.apart]);
        }
        workgroupBarrier();
    }
    let result = pooled[me.thread - me.lane * s.at.apart];
    workgroupBarrier();
    return result;
}

// The largest of the `len` values of `a` from `first` on, and its position among them.
fn peak_of(me: Worker, first: u32, len: u32) -> vec2f {
    var peak = neutral(MAX);
    for (var at = me.lane; at < len; at += s.at.lanes) {
        peak = combine(MAX, peak, vec2f(a[first + at], f32(at)));
    }
    return pool(MAX, me, peak);
}
