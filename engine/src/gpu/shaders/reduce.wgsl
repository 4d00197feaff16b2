// Sums and maxima.

fn combine(x: f32, y: f32) -> f32 {
    if s.operation == 0u {
        return x + y;
    }
    return select(x, y, y > x || is_nan(y));
}

// Reduces every `step`th value of the result that starts at `base`. `first` is below the end.
fn reduce_some(base: u32, first: u32, step: u32) -> f32 {
    var total = a[base + offsets(first, s.kept, s.rank).x];
    for (var position = first + step; position < s.end; position += step) {
        total = combine(total, a[base + offsets(position, s.kept, s.rank).x]);
    }
    return total;
}

fn write_total(at: u32, total: f32) {
    if (s.at.given & HAS_SCALE) != 0u {
        out[at] += scale[s.at.scale] * total;
    } else if s.first > 0u {
        out[at] = combine(out[at], total);
    } else {
        out[at] = total;
    }
}

// A thread for each result.
@compute @workgroup_size(THREADS)
fn reduce(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item < s.at.items {
        let at = offsets(item, 0u, s.kept);
        write_total(s.at.out + at.y, reduce_some(s.at.a + at.x, s.first, 1u));
    }
}

var<workgroup> partial: array<f32, THREADS>;

// A workgroup for each result, of which there are at least `THREADS` values.
@compute @workgroup_size(THREADS)
fn reduce_long(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid);
    if item >= s.at.items {
        return;
    }
    let at = offsets(item, 0u, s.kept);
    partial[lane] = reduce_some(s.at.a + at.x, s.first + lane, THREADS);
    workgroupBarrier();
    if lane == 0u {
        var total = partial[0];
        for (var other = 1u; other < THREADS; other++) {
            total = combine(total, partial[other]);
        }
        write_total(s.at.out + at.y, total);
    }
}
