//! Runs a hand-made tape on every instruction set and every choice of shaders.

use pollster::block_on;

use crate::cache::Key;
use crate::cpu;
use crate::data::Column;
use crate::device::{Device, Run};
#[cfg(feature = "gpu")]
use crate::gpu::Adapter;
use crate::ir::{Id, Op, Tape, Update};
use crate::plan::{self, Plan};
use crate::step::Job;

pub const KEY: Key = Key { job: Job::Predict { output: 0 }, rows: 1 };

/// A tape, and the values of its shared buffers.
pub struct Bench {
    pub tape: Tape,
    pub shared: Vec<Vec<f32>>,
    random: fastrand::Rng,
}

impl Bench {
    pub fn new() -> Self {
        Self { tape: Tape::default(), shared: Vec::new(), random: fastrand::Rng::with_seed(3) }
    }

    pub fn given(&mut self, shape: &[usize], values: Vec<f32>) -> Id {
        self.shared.push(values);
        self.tape.push(Op::Shared(self.shared.len() - 1), &[], shape.to_vec()).unwrap()
    }

    /// Small whole numbers, whose sums are exact in any order, and among which ties are common.
    pub fn random(&mut self, shape: &[usize]) -> (Id, Vec<f32>) {
        let len = shape.iter().product();
        let values: Vec<f32> = (0..len).map(|_| f32::from(self.random.i8(-3..=3))).collect();
        (self.given(shape, values.clone()), values)
    }

    /// A batch of matrices that lie in memory by rows or by columns, and its values by rows.
    pub fn matrices(&mut self, [batch, m, n]: [usize; 3], by_columns: bool) -> (Id, Vec<f32>) {
        if !by_columns {
            return self.random(&[batch, m, n]);
        }
        let (id, stored) = self.random(&[batch, n, m]);
        let value = |at: usize| stored[at / (m * n) * m * n + at % n * m + at / n % m];
        (self.tape.transpose(id).unwrap(), (0..batch * m * n).map(value).collect())
    }

    /// Checks each of `results` on each machine, by storing it in a shared buffer of zeros.
    /// Negating it first keeps that update from being absorbed into the kernel under test.
    pub fn check(mut self, results: &[(Id, Vec<f32>)], tolerance: f32) {
        let scale = self.tape.scalar(-1.0).unwrap();
        let mut updates = Vec::new();
        let mut expected = Vec::new();
        for (id, values) in results {
            let target = self.given(&self.tape.shape(*id), vec![0.0; values.len()]);
            let delta = self.tape.unary(crate::ir::Func::Neg, *id).unwrap();
            updates.push(Update { target, scale, delta });
            expected.push((self.shared.len() - 1, values.clone()));
        }
        self.check_updates(&updates, &expected, tolerance);
    }

    /// Checks what shared buffers hold after one step, on each machine.
    pub fn check_updates(
        &self,
        updates: &[Update],
        expected: &[(usize, Vec<f32>)],
        tolerance: f32,
    ) {
        let plan = plan::compile(&self.tape, &[], &[], updates).unwrap();
        let lens: Vec<usize> = self.shared.iter().map(Vec::len).collect();
        for (name, mut device) in machines(&lens) {
            for (index, values) in self.shared.iter().enumerate() {
                device.write(index, values).unwrap();
            }
            let mut run = start(&mut device, KEY, &plan, Vec::new());
            block_on(run.step(&[0])).unwrap();
            for (case, (index, expected)) in expected.iter().enumerate() {
                let actual = block_on(run.shared(*index)).unwrap();
                assert_eq!(actual.len(), expected.len());
                for (at, (&a, &e)) in actual.iter().zip(expected).enumerate() {
                    let close = a == e || (a - e).abs() <= tolerance * e.abs().max(1.0);
                    assert!(
                        close || (a.is_nan() && e.is_nan()),
                        "{name}, case {case}[{at}]: {a}, not {e}"
                    );
                }
            }
        }
    }
}

pub fn start<'a>(
    device: &'a mut Device,
    key: Key,
    plan: &Plan,
    columns: Vec<Column<'a>>,
) -> Run<'a> {
    let planner = &|_: &Key| Ok(plan.clone());
    match device {
        Device::Cpu(device) => Run::Cpu(device.start(&[key], planner, columns).unwrap()),
        #[cfg(feature = "gpu")]
        Device::Gpu(device) => Run::Gpu(device.start(&[key], planner, &columns).unwrap()),
    }
}

#[cfg(feature = "gpu")]
pub fn gpu(lens: &[usize]) -> Box<crate::gpu::Device> {
    let context = block_on(crate::gpu::Context::new()).unwrap_or_else(|error| {
        panic!("{error} Without a GPU, install a software adapter: apt install mesa-vulkan-drivers")
    });
    Box::new(block_on(crate::gpu::Device::new(context, lens)).unwrap())
}

pub fn machines(lens: &[usize]) -> Vec<(String, Device)> {
    let mut machines = Vec::new();
    for isa in cpu::Isa::available() {
        let mut device = cpu::Device::new(lens).unwrap();
        device.isa = isa;
        machines.push((format!("{isa:?}"), Device::Cpu(device)));
    }
    #[cfg(feature = "gpu")]
    for adapter in [Adapter::Software, Adapter::HARDWARE, Adapter::SMALL] {
        let mut device = gpu(lens);
        device.context.adapter = adapter;
        machines.push((format!("GPU, shaders for {adapter:?}"), Device::Gpu(device)));
    }
    machines
}
