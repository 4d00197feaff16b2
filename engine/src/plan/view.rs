//! Strided views of buffers, which make transposing, broadcasting and most reshaping free.

use super::{Axis, Slot, SlotOffset};

#[derive(Clone)]
pub struct View {
    pub place: SlotOffset,
    pub shape: Vec<usize>,
    /// In values. An axis of length 1 has stride 0, like one that is broadcast.
    pub strides: Vec<usize>,
}

impl View {
    /// A row-major tensor at the start of `slot`.
    #[inline(never)]
    pub fn whole(slot: Slot, shape: &[usize]) -> Self {
        Self::in_order(slot, shape, &Vec::from_iter(0..shape.len()))
    }

    /// A tensor without gaps, whose axes lie in memory in `order`, outermost first.
    pub fn in_order(slot: Slot, shape: &[usize], order: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev().filter(|&&axis| shape[axis] > 1) {
            strides[axis] = stride;
            stride *= shape[axis];
        }
        Self { place: SlotOffset { slot, offset: 0 }, shape: shape.to_vec(), strides }
    }

    pub fn is_row_major(&self) -> bool {
        self.strides == Self::whole(self.place.slot, &self.shape).strides
    }

    pub fn is_broadcast(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&len, &stride)| len > 1 && stride == 0)
    }

    /// The axes as they lie in memory, outermost first.
    #[inline(never)]
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = Vec::new();
        for (axis, &stride) in self.strides.iter().enumerate() {
            order.insert(order.partition_point(|&other| self.strides[other] >= stride), axis);
        }
        order
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let pick = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect();
        Self { place: self.place, shape: pick(&self.shape), strides: pick(&self.strides) }
    }

    #[inline(never)]
    pub fn slice(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut slice = self.clone();
        slice.place.offset += start * self.strides[axis];
        slice.shape[axis] = len;
        if len == 1 {
            slice.strides[axis] = 0;
        }
        slice
    }

    /// The same values under another shape, if strides can express it.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut runs = axes(&self.shape, [&self.strides; 2], &Vec::from_iter(0..self.shape.len()));
        let mut strides = vec![0; shape.len()];
        let (mut left, mut stride) = (1, 0);
        for (axis, &len) in shape.iter().enumerate().rev().filter(|&(_, &len)| len > 1) {
            if left == 1 {
                let run = runs.pop()?;
                (left, stride) = (run.len, run.strides[0]);
            }
            if !left.is_multiple_of(len) {
                return None;
            }
            strides[axis] = stride;
            stride *= len;
            left /= len;
        }
        Some(Self { place: self.place, shape: shape.to_vec(), strides })
    }

    /// The strides of a batch of matrices. An axis of length 1 may claim any stride, and claims
    /// 1, which opens the fast kernels to it.
    #[inline(never)]
    pub fn matrix_strides(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| if self.shape[axis] == 1 { 1 } else { self.strides[axis] })
    }
}

/// The fewest loops that walk two views of one shape together, in `order`. There is always one.
pub fn axes(shape: &[usize], strides: [&[usize]; 2], order: &[usize]) -> Vec<Axis> {
    let mut axes: Vec<Axis> = Vec::new();
    for &axis in order.iter().filter(|&&axis| shape[axis] > 1) {
        let (len, strides) = (shape[axis], strides.map(|strides| strides[axis]));
        match axes.last_mut() {
            Some(outer) if outer.strides == strides.map(|stride| stride * len) => {
                *outer = Axis { len: outer.len * len, strides };
            }
            _ => axes.push(Axis { len, strides }),
        }
    }
    if axes.is_empty() {
        axes.push(Axis { len: 1, strides: [1, 1] });
    }
    axes
}
