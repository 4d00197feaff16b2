// The matrix product for hardware. A workgroup takes a tile of `SIDE` × `SIDE` sums, and reads its
// operands once into shared memory. `SIDE` is 8, 32, 64 or 128, and is set as the shader is compiled.

// A vector holds rows, or columns, that are this far apart. So threads side by side touch values
// side by side, whichever way the matrices lie.
const GAP = SIDE / 4u;
// The terms along k that are held at once: one vector of each operand for each thread.
const DEPTH = THREADS / GAP;
// The threads along a side of the tile. In the largest tile each keeps 2 × 2 blocks.
const EDGE = min(GAP, 16u);
// A small tile has fewer blocks than there are threads, so this many share out a block's terms.
const SLICES = THREADS / (EDGE * EDGE);
// The spare vector keeps the writes of one column out of one bank of the memory.
const PITCH = GAP + 1u;
const RIGHT = DEPTH * PITCH;

var<workgroup> held: array<vec4f, select(4u * THREADS, 2u * RIGHT, SLICES == 1u)>;

// The term and the vector that a thread reads, such that the reads run along the memory.
fn share_of(thread: u32, is_along_k: bool) -> vec2u {
    return select(vec2u(thread / GAP, thread % GAP), vec2u(thread % DEPTH, thread / DEPTH), is_along_k);
}

@compute @workgroup_size(THREADS)
fn tiled(grid: Grid, @builtin(local_invocation_index) index: u32) {
    if group_index(grid) >= s.at.items {
        return;
    }
    // Tells the compiler that no index into the shared memory needs a check.
    let thread = index % THREADS;
    let tile = tile_of(group_index(grid), SIDE);
    let of_a = share_of(thread, s.a.z == 1u);
    let of_b = share_of(thread, s.b.y == 1u);
    let rows = rows_of_a(tile, of_a.y + FOUR * GAP);
    let columns = columns_of_b(tile, of_b.y + FOUR * GAP);
    let down = thread / EDGE % EDGE;
    let across = thread % EDGE;
    let slice = thread / (EDGE * EDGE);

    var sums = array<mat4x4f, 4>();
    var next_a = read_a(rows + min(tile.first + of_a.x, s.k - 1u) * s.a.z);
    var next_b = read_b(columns + min(tile.first + of_b.x, s.k - 1u) * s.b.y);
    for (var start = tile.first; start < tile.end; start += DEPTH) {
        held[of_a.x * PITCH + of_a.y] = select(vec4f(), next_a, start + of_a.x < tile.end);
        held[RIGHT + of_b.x * PITCH + of_b.y] = select(vec4f(), next_b, start + of_b.x < tile.end);
        workgroupBarrier();
        // These reads are under way while the terms that are held are multiplied.
        next_a = read_a(rows + min(start + DEPTH + of_a.x, s.k - 1u) * s.a.z);
        next_b = read_b(columns + min(start + DEPTH + of_b.x, s.k - 1u) * s.b.y);
        for (var term = 0u; term < DEPTH / SLICES; term++) {
            let line = (term * SLICES + slice) * PITCH;
            let left = held[line + down];
            let right = held[RIGHT + line + across];
            sums[0] += outer(left, right);
            if GAP > EDGE {
                let lower = held[line + down + EDGE];
                let further = held[RIGHT + line + across + EDGE];
                sums[1] += outer(left, further);
                sums[2] += outer(lower, right);
                sums[3] += outer(lower, further);
            }
        }
        workgroupBarrier();
    }

    if SLICES == 1u {
        finish_block(tile, down, across, GAP, sums[0]);
        if GAP > EDGE {
            finish_block(tile, down, across + EDGE, GAP, sums[1]);
            finish_block(tile, down + EDGE, across, GAP, sums[2]);
            finish_block(tile, down + EDGE, across + EDGE, GAP, sums[3]);
        }
        return;
    }
    // The first four slices each add up one row of their block.
    for (var row = 0u; row < 4u; row++) {
        held[row * THREADS + thread] = sums[0][0];
        sums[0] = mat4x4f(sums[0][1], sums[0][2], sums[0][3], sums[0][0]);
    }
    workgroupBarrier();
    if slice < 4u {
        var total = vec4f();
        for (var other = 0u; other < SLICES; other++) {
            total += held[slice * THREADS + (other * EDGE + down) * EDGE + across];
        }
        finish(tile.matrix, tile.row + down + slice * GAP, tile.column + across + FOUR * GAP, total);
    }
}
