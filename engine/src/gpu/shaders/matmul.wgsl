// The matrix product, with the bias, Relu, gate or update that it has absorbed.
//
// A thread keeps blocks of 4 × 4 sums, whose columns as a WGSL matrix are the rows of the output.
// A block that hangs over an edge repeats the last row or column, and drops those sums.

struct Settings {
    at: Places,
    m: u32,
    n: u32,
    k: u32,
    relu: u32,
    // Strides by batch, row and column.
    a: vec4u,
    b: vec4u,
    c: vec4u,
    gate: vec4u,
    out: vec4u,
}

@group(0) @binding(0) var<uniform> s: Settings;

const FOUR = vec4u(0u, 1u, 2u, 3u);

// A square of the output, and the terms along k that are summed for it.
struct Tile {
    // Each part of a product is written as a matrix of its own.
    matrix: u32,
    row: u32,
    column: u32,
    first: u32,
    end: u32,
}

fn tile_of(item: u32, side: u32) -> Tile {
    let down = (s.m + side - 1u) / side;
    let across = (s.n + side - 1u) / side;
    let matrix = item / across / down;
    let first = matrix % s.at.parts * s.at.span;
    return Tile(matrix, item / across % down * side, item % across * side, first, min(first + s.at.span, s.k));
}

fn rows_of_a(tile: Tile, rows: vec4u) -> vec4u {
    return s.at.a + tile.matrix / s.at.parts * s.a.x + min(tile.row + rows, vec4u(s.m - 1u)) * s.a.y;
}

fn columns_of_b(tile: Tile, columns: vec4u) -> vec4u {
    return s.at.b + tile.matrix / s.at.parts * s.b.x + min(tile.column + columns, vec4u(s.n - 1u)) * s.b.z;
}

fn read_a(at: vec4u) -> vec4f {
    return vec4f(a[at.x], a[at.y], a[at.z], a[at.w]);
}

fn read_b(at: vec4u) -> vec4f {
    return vec4f(b[at.x], b[at.y], b[at.z], b[at.w]);
}

fn outer(left: vec4f, right: vec4f) -> mat4x4f {
    return mat4x4f(left.x * right, left.y * right, left.z * right, left.w * right);
}

// Writes four sums of a row. All four are read for before any is written, so the reads overlap.
fn finish(matrix: u32, row: u32, columns: vec4u, sums: vec4f) {
    if row >= s.m || columns.x >= s.n {
        return;
    }
    let line = vec2u(matrix, row);
    let inside = min(columns, vec4u(s.n - 1u));
    let to = s.at.out + dot(line, s.out.xy) + inside * s.out.z;
    var v = sums;
    if (s.at.given & HAS_SCALE) != 0u {
        v = vec4f(out[to.x], out[to.y], out[to.z], out[to.w]) + scale[s.at.scale] * v;
    }
    if (s.at.given & HAS_C) != 0u {
        let at = s.at.c + dot(line, s.c.xy) + inside * s.c.z;
        v += vec4f(c[at.x], c[at.y], c[at.z], c[at.w]);
    }
    if s.relu != 0u {
        v = vec4f(relu(v.x), relu(v.y), relu(v.z), relu(v.w));
    }
    if (s.at.given & HAS_GATE) != 0u {
        let at = s.at.gate + dot(line, s.gate.xy) + inside * s.gate.z;
        v = vec4f(gated(v.x, gate[at.x]), gated(v.y, gate[at.y]), gated(v.z, gate[at.z]), gated(v.w, gate[at.w]));
    }
    out[to.x] = v.x;
    if columns.y < s.n { out[to.y] = v.y; }
    if columns.z < s.n { out[to.z] = v.z; }
    if columns.w < s.n { out[to.w] = v.w; }
}

// A block whose rows and columns are `gap` apart.
fn finish_block(tile: Tile, row: u32, column: u32, gap: u32, sums: mat4x4f) {
    var rest = sums;
    for (var at = 0u; at < 4u; at++) {
        finish(tile.matrix, tile.row + row + at * gap, tile.column + column + FOUR * gap, rest[0]);
        // An index that varies would move the sums out of the registers.
        rest = mat4x4f(rest[1], rest[2], rest[3], rest[0]);
    }
}

// A thread for each block, with no shared memory.
@compute @workgroup_size(THREADS)
fn direct(grid: Grid, @builtin(local_invocation_index) thread: u32) {
    let item = group_index(grid) * THREADS + thread;
    if item >= s.at.items {
        return;
    }
    let tile = tile_of(item, 4u);
    let rows = rows_of_a(tile, FOUR);
    let columns = columns_of_b(tile, FOUR);
    var sums = mat4x4f();
    for (var at = tile.first; at < tile.end; at++) {
        sums += outer(read_a(rows + at * s.a.z), read_b(columns + at * s.b.y));
    }
    finish_block(tile, 0u, 0u, 1u, sums);
}

// Adds up the `k` parts of a product, which are in `a`. A team takes each value of the output.
@compute @workgroup_size(THREADS)
fn add_parts(grid: Grid, @builtin(local_invocation_index) thread: u32) {
    let me = worker(grid, thread);
    let area = s.m * s.n;
    let matrix = me.item / area;
    let within = me.item % area;
    var total = vec2f();
    for (var part = me.lane; part < s.k; part += s.at.lanes) {
        total.x += a[(matrix * s.k + part) * area + within];
    }
    total = pool(SUM, me, total);
    if me.writes && me.lane == 0u {
        finish(matrix, within / s.n, within % s.n + FOUR * s.n, vec4f(total.x));
    }
}
