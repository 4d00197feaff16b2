// Reads and writes a table [outer, len, inner] by the indexes [outer, count, inner] in `b`.

struct Settings {
    at: Places,
    // Those of the indexes.
    strides: vec3u,
    len: u32,
    inner: u32,
    count: u32,
    // A scatter's threads share out each line of the table among this many owners.
    owners: u32,
    // A dispatch scatters the entries from `first` up to `end`.
    first: u32,
    end: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

// The entry of the table that an index names, or `len` if it is out of range.
fn entry_at(position: vec3u) -> u32 {
    let given = b[s.at.b + dot(position, s.strides)];
    let index = select(given, given + f32(s.len), given < 0.0);
    return select(s.len, u32(index), index >= 0.0 && index < f32(s.len) && !is_nan(given));
}

@compute @workgroup_size(THREADS)
fn take(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let position = vec3u(item / s.inner / s.count, item / s.inner % s.count, item % s.inner);
    let entry = entry_at(position);
    var value = not_a_number(s.at);
    if entry < s.len {
        value = a[s.at.a + (position.x * s.len + entry) * s.inner + position.z];
    }
    out[s.at.out + item] = value;
}

@compute @workgroup_size(THREADS)
fn clear(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item < s.at.items {
        out[s.at.out + item] = 0.0;
    }
}

@compute @workgroup_size(THREADS)
fn scatter(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let block = item / s.inner / s.owners;
    let owner = item / s.inner % s.owners;
    let within = item % s.inner;
    var factor = 1.0;
    if (s.at.given & HAS_SCALE) != 0u {
        factor = scale[s.at.scale];
    }
    for (var at = s.first; at < s.end; at++) {
        let entry = entry_at(vec3u(block, at, within));
        if entry < s.len && entry % s.owners == owner {
            let value = a[s.at.a + (block * s.count + at) * s.inner + within];
            out[s.at.out + (block * s.len + entry) * s.inner + within] += factor * value;
        }
    }
}
