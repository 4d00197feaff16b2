// The numbers from 0 up to 1 that the CPU's `noise` draws, from the three words of key in `a`.

struct Settings {
    at: Places,
    stream: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

// Chris Wellons's `lowbias32` hash.
fn scramble(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * 0x7feb352du;
    x = (x ^ (x >> 15u)) * 0x846ca68bu;
    return x ^ (x >> 16u);
}

@compute @workgroup_size(THREADS)
fn noise(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    var key = scramble(s.stream);
    for (var word = 0u; word < 3u; word++) {
        key = scramble(key + u32(a[s.at.a + word]));
    }
    out[s.at.out + item] = f32(scramble(scramble(item) ^ key) >> 8u) * 0x1p-24f;
}
