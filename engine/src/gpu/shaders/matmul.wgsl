// The matrix product, with the bias, Relu, gate or update that it has absorbed.
//
// In all three kernels a thread keeps a tile of 4 × 4 sums, whose columns as a WGSL matrix are
// the rows of the output. A tile that hangs over an edge repeats the last row or column, and
// drops those sums.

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

// The batch, row and column at which a square of the output starts.
fn corner_of(item: u32, side: u32) -> vec3u {
    let down = (s.m + side - 1u) / side;
    let across = (s.n + side - 1u) / side;
    return vec3u(item / across / down, item / across % down * side, item % across * side);
}

fn rows_of_a(corner: vec3u) -> vec4u {
    return s.at.a + corner.x * s.a.x + min(corner.y + FOUR, vec4u(s.m - 1u)) * s.a.y;
}

fn columns_of_b(corner: vec3u) -> vec4u {
    return s.at.b + corner.x * s.b.x + min(corner.z + FOUR, vec4u(s.n - 1u)) * s.b.z;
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

// A tile's sums over every `step`th position along k.
fn tile_sums(corner: vec3u, first: u32, step: u32) -> mat4x4f {
    let rows = rows_of_a(corner);
    let columns = columns_of_b(corner);
    var sums = mat4x4f();
    for (var at = first; at < s.k; at += step) {
        sums += outer(read_a(rows + at * s.a.z), read_b(columns + at * s.b.y));
    }
    return sums;
}

fn finish(position: vec3u, sum: f32) {
    if position.y >= s.m || position.z >= s.n {
        return;
    }
    let at = s.at.out + dot(position, s.out.xyz);
    if (s.at.given & HAS_SCALE) != 0u {
        out[at] += scale[s.at.scale] * sum;
        return;
    }
    var value = sum;
    if (s.at.given & HAS_C) != 0u {
        value += c[s.at.c + dot(position, s.c.xyz)];
    }
    if s.relu != 0u {
        value = relu(value);
    }
    if (s.at.given & HAS_GATE) != 0u {
        value = gated(value, gate[s.at.gate + dot(position, s.gate.xyz)]);
    }
    out[at] = value;
}

fn finish_tile(corner: vec3u, sums: mat4x4f) {
    for (var row = 0u; row < 4u; row++) {
        for (var column = 0u; column < 4u; column++) {
            finish(corner + vec3u(0u, row, column), sums[row][column]);
        }
    }
}

// A thread for each tile.
@compute @workgroup_size(THREADS)
fn direct(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item < s.at.items {
        let corner = corner_of(item, 4u);
        finish_tile(corner, tile_sums(corner, 0u, 1u));
    }
}

var<workgroup> partial: array<mat4x4f, THREADS>;

// A workgroup for each tile, whose threads share out k: for outputs too small to fill a GPU.
@compute @workgroup_size(THREADS)
fn split(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid);
    if item >= s.at.items {
        return;
    }
    let corner = corner_of(item, 4u);
    partial[lane] = tile_sums(corner, lane, THREADS);
    workgroupBarrier();
    if lane < 16u {
        var sum = 0.0;
        for (var other = 0u; other < THREADS; other++) {
            sum += partial[other][lane / 4u][lane % 4u];
        }
        finish(corner + vec3u(0u, lane / 4u, lane % 4u), sum);
    }
}

const DEPTH = 16u;
var<workgroup> lefts: array<array<vec4f, 8>, DEPTH>;
var<workgroup> rights: array<array<vec4f, 8>, DEPTH>;

// A workgroup for each square of 8 × 8 tiles, which reads its operands once into shared memory.
@compute @workgroup_size(THREADS)
fn tiled(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid);
    if item >= s.at.items {
        return;
    }
    let down = lane / 8u;
    let across = lane % 8u;
    let corner = corner_of(item, 32u) + vec3u(0u, down * 4u, across * 4u);
    let rows = rows_of_a(corner);
    let columns = columns_of_b(corner);
    var sums = mat4x4f();
    for (var start = 0u; start < s.k; start += DEPTH) {
        // The eight threads that need the same rows, or the same columns, share their loading.
        for (var part = 0u; part < DEPTH; part += 8u) {
            lefts[part + across][down] = read_a(rows + min(start + part + across, s.k - 1u) * s.a.z);
            rights[part + down][across] = read_b(columns + min(start + part + down, s.k - 1u) * s.b.y);
        }
        workgroupBarrier();
        for (var at = 0u; at < min(DEPTH, s.k - start); at++) {
            sums += outer(lefts[at][down], rights[at][across]);
        }
        workgroupBarrier();
    }
    finish_tile(corner, sums);
}
