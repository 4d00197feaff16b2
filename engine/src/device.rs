//! One interface over the two back ends.

use std::ops::Range;

use crate::cache::{Key, Planner};
use crate::data::Column;
use crate::error::Result;
#[cfg(feature = "gpu")]
use crate::gpu_part::{self, GpuDevice, GpuRun};
use crate::step::{self, Job};
use crate::{Backend, Graph, cpu};

/// Below this many multiply-adds a row, a step takes the CPU less time than a GPU needs to
/// dispatch its kernels.
const WORTH_A_GPU: u64 = 2_000_000;

/// Holds a model's shared buffers and its plans.
pub enum Device {
    Cpu(cpu::Device),
    #[cfg(feature = "gpu")]
    Gpu(Box<dyn GpuDevice>),
}

/// A device with data and plans in place, on which steps can be taken.
pub enum Run<'a> {
    Cpu(cpu::Run<'a>),
    #[cfg(feature = "gpu")]
    Gpu(Box<dyn GpuRun + 'a>),
}

impl Device {
    pub async fn new(graph: &Graph, backend: Backend) -> Result<Self> {
        let lens = step::shared_lens(graph);
        if backend == Backend::WebGpu {
            return Self::gpu(&lens, true).await;
        }
        if backend == Backend::Auto
            && graph.row_cost().work >= WORTH_A_GPU
            && let Ok(device) = Self::gpu(&lens, false).await
        {
            return Ok(device);
        }
        Ok(Self::Cpu(cpu::Device::new(&lens)?))
    }

    #[cfg(feature = "gpu")]
    async fn gpu(lens: &[usize], accept_software: bool) -> Result<Self> {
        gpu_part::open(lens, accept_software).await.map(Self::Gpu)
    }

    #[cfg(not(feature = "gpu"))]
    async fn gpu(_: &[usize], _: bool) -> Result<Self> {
        Err(crate::Error::BackendUnavailable("this build of Covey leaves WebGPU out".into()))
    }

    pub fn backend(&self) -> Backend {
        match self {
            Self::Cpu(_) => Backend::Cpu,
            #[cfg(feature = "gpu")]
            Self::Gpu(_) => Backend::WebGpu,
        }
    }

    /// New buffers of these lengths on the same back end, for a check. On a GPU they share its
    /// compiled shaders, and small work takes the shaders that only large work would.
    pub async fn beside(&self, lens: &[usize]) -> Result<Self> {
        Ok(match self {
            Self::Cpu(_) => Self::Cpu(cpu::Device::new(lens)?),
            #[cfg(feature = "gpu")]
            Self::Gpu(device) => Self::Gpu(device.beside(lens).await?),
        })
    }

    /// Takes them laid out as [`Graph::initial_weights`].
    pub fn write_weights(&mut self, graph: &Graph, weights: &[f32]) -> Result<()> {
        let mut parameters = graph.parameters().iter().enumerate();
        parameters.try_for_each(|(index, one)| self.write(index, &weights[one.range.clone()]))
    }

    pub fn write_frozen(&mut self, graph: &Graph) -> Result<()> {
        let mut frozen = (graph.parameters().len()..).zip(graph.frozen_values());
        frozen.try_for_each(|(index, values)| self.write(index, &values?))
    }

    /// Overwrites a whole shared buffer.
    pub fn write(&mut self, shared: usize, values: &[f32]) -> Result<()> {
        match self {
            Self::Cpu(device) => device.shared[shared].copy_from_slice(values),
            #[cfg(feature = "gpu")]
            Self::Gpu(device) => device.write(shared, values)?,
        }
        Ok(())
    }

    /// Replaces the shared buffers from `first` on with zeros of these lengths.
    pub fn reset(&mut self, first: usize, lens: &[usize]) -> Result<()> {
        match self {
            Self::Cpu(device) => device.reset(first, lens),
            #[cfg(feature = "gpu")]
            Self::Gpu(device) => device.reset(first, lens),
        }
    }

    /// Copies the first shared buffer of each pair to the second, a later one of the same length.
    pub fn copy(&mut self, pairs: &[(usize, usize)]) -> Result<()> {
        match self {
            Self::Cpu(device) => {
                for &(from, to) in pairs {
                    let (earlier, later) = device.shared.split_at_mut(to);
                    later[0].copy_from_slice(&earlier[from]);
                }
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(device) => device.copy(pairs)?,
        }
        Ok(())
    }

    /// Those shared buffers, end to end.
    pub async fn read(&mut self, shared: Range<usize>) -> Result<Vec<f32>> {
        match self {
            Self::Cpu(device) => {
                let buffers: Vec<&[f32]> = device.shared[shared].iter().map(|b| &b[..]).collect();
                Ok(buffers.concat())
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(device) => device.read(shared).await,
        }
    }

    /// Gets ready to go through `rows` rows, `batch` at a time and then what is left.
    pub fn start<'a>(
        &'a mut self,
        graph: &Graph,
        job: Job,
        columns: Vec<Column<'a>>,
        (rows, batch): (usize, usize),
    ) -> Result<Run<'a>> {
        let batch = batch.min(rows);
        let sizes = [batch, rows % batch].into_iter().filter(|&size| size > 0);
        let keys: Vec<Key> = sizes.map(|rows| Key { job: job.clone(), rows }).collect();
        self.start_plans(&keys, &|key| step::plan(graph, &key.job, key.rows), columns)
    }

    pub fn start_plans<'a>(
        &'a mut self,
        keys: &[Key],
        plan: &Planner,
        columns: Vec<Column<'a>>,
    ) -> Result<Run<'a>> {
        Ok(match self {
            Self::Cpu(device) => Run::Cpu(device.start(keys, plan, columns)?),
            #[cfg(feature = "gpu")]
            Self::Gpu(device) => Run::Gpu(device.start(keys, plan, &columns)?),
        })
    }
}

impl Run<'_> {
    /// Takes a step on these rows, or queues it. Their number is one that `start` planned for.
    pub async fn step(&mut self, rows: &[u32]) -> Result<()> {
        match self {
            Self::Cpu(run) => run.step(rows),
            #[cfg(feature = "gpu")]
            Self::Gpu(run) => run.step(rows).await?,
        }
        Ok(())
    }

    /// Waits until every step so far is done.
    pub async fn wait(&mut self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "gpu")]
            Self::Gpu(run) => run.wait().await,
        }
    }

    /// Like [`Self::result`], but a GPU may hold values back to save a round trip. A later call
    /// gives them before its own.
    pub async fn result_so_far(&mut self, rows: usize, len: usize) -> Result<Vec<f32>> {
        match self {
            Self::Cpu(_) => self.result(rows, len).await,
            #[cfg(feature = "gpu")]
            Self::Gpu(run) => run.result_so_far(rows, len).await,
        }
    }

    /// The `len` values of the result of the last step, which was on `rows` rows.
    pub async fn result(&mut self, rows: usize, len: usize) -> Result<Vec<f32>> {
        match self {
            Self::Cpu(run) => Ok(run.result(rows)[..len].to_vec()),
            #[cfg(feature = "gpu")]
            Self::Gpu(run) => run.result(rows, len).await,
        }
    }

    pub async fn shared(&mut self, index: usize) -> Result<Vec<f32>> {
        match self {
            Self::Cpu(run) => Ok(run.shared[index].to_vec()),
            #[cfg(feature = "gpu")]
            Self::Gpu(run) => run.shared(index).await,
        }
    }
}
