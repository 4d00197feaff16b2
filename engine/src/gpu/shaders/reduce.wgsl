// Sums and maxima. An item is one part of one result.

@compute @workgroup_size(THREADS)
fn reduce(grid: Grid, @builtin(local_invocation_index) thread: u32) {
    let me = worker(grid, thread);
    let results = s.at.items / s.at.parts;
    let at = offsets(me.item % results, 0u, s.kept);
    let first = me.item / results * s.at.span;
    var total = neutral(s.operation);
    for (var position = first + me.lane; position < min(first + s.at.span, s.len); position += s.at.lanes) {
        total = combine(s.operation, total, vec2f(a[s.at.a + at.x + offsets(position, s.kept, s.rank).x], 0.0));
    }
    total = pool(s.operation, me, total);
    if me.writes && me.lane == 0u {
        let to = s.at.out + select(at.y, me.item, s.at.parts > 1u);
        if (s.at.given & HAS_SCALE) != 0u {
            out[to] += scale[s.at.scale] * total.x;
        } else {
            out[to] = total.x;
        }
    }
}
