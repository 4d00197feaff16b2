// What the kernels on strided tensors share.

struct Settings {
    at: Places,
    // A `Func`, or for a reduction 0 to sum and 1 to take the maximum.
    operation: u32,
    rank: u32,
    // A reduction's kept axes come first.
    kept: u32,
    // How many values each of its results has.
    len: u32,
    // The length and the two strides of each axis, outermost first.
    axes: array<vec4u, 8>,
}

@group(0) @binding(0) var<uniform> s: Settings;

// The offsets in both tensors of a position among the axes `first` up to `end`.
fn offsets(position: u32, first: u32, end: u32) -> vec2u {
    var rest = position;
    var sum = vec2u();
    for (var axis = end; axis > first + 1u; axis--) {
        let entry = s.axes[axis - 1u];
        sum += rest % entry.x * entry.yz;
        rest /= entry.x;
    }
    return sum + rest * s.axes[min(first, 7u)].yz;
}
