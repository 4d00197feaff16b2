//! The way to the WebGPU back end, whose code a page fetches only when it opens a GPU.
//!
//! The build cuts the wasm module by what each function can reach. So nothing but [`open`] names
//! the back end, and the rest of the engine calls it through these traits.

use std::ops::Range;

use wasm_split_helpers::wasm_split;

use crate::cache::{Key, Planner};
use crate::data::Column;
use crate::error::{Error, Pending, Result};
use crate::gpu;

pub trait GpuDevice: wgpu::WasmNotSendSync {
    fn beside<'a>(&'a self, lens: &'a [usize]) -> Pending<'a, Box<dyn GpuDevice>>;
    fn write(&mut self, shared: usize, values: &[f32]) -> Result<()>;
    fn reset(&mut self, first: usize, lens: &[usize]) -> Result<()>;
    fn copy(&mut self, pairs: &[(usize, usize)]) -> Result<()>;
    fn read(&mut self, shared: Range<usize>) -> Pending<'_, Vec<f32>>;
    fn start(&mut self, keys: &[Key], plan: &Planner, columns: &[Column]) -> Result<Started<'_>>;
}

pub type Started<'a> = Box<dyn GpuRun + 'a>;

pub trait GpuRun: wgpu::WasmNotSend {
    fn step<'a>(&'a mut self, rows: &'a [u32]) -> Pending<'a, ()>;
    fn wait(&mut self) -> Pending<'_, ()>;
    fn result_so_far(&mut self, rows: usize, len: usize) -> Pending<'_, Vec<f32>>;
    fn result(&mut self, rows: usize, len: usize) -> Pending<'_, Vec<f32>>;
    fn shared(&mut self, index: usize) -> Pending<'_, Vec<f32>>;
}

pub async fn open(lens: &[usize], accept_software: bool) -> Result<Box<dyn GpuDevice>> {
    // A page without an adapter need fetch nothing. And wgpu panics where the global object is
    // neither a window nor a worker, as in Node.
    #[cfg(target_arch = "wasm32")]
    if !wgpu::util::is_browser_webgpu_supported().await {
        return Err(Error::BackendUnavailable("there is no WebGPU adapter here".into()));
    }
    enter(lens, accept_software).await?.await
}

#[wasm_split(gpu, fallible)]
fn enter(lens: &[usize], accept_software: bool) -> Result<Pending<'_, Box<dyn GpuDevice>>> {
    Ok(Box::pin(async move {
        let context = gpu::Context::new().await?;
        if context.adapter == gpu::Adapter::Software && !accept_software {
            return Err(Error::BackendUnavailable("the only adapter is a software one".into()));
        }
        device(context, lens).await
    }))
}

async fn device(context: gpu::Context, lens: &[usize]) -> Result<Box<dyn GpuDevice>> {
    Ok(Box::new(gpu::Device::new(context, lens).await?))
}

impl GpuDevice for gpu::Device {
    fn beside<'a>(&'a self, lens: &'a [usize]) -> Pending<'a, Box<dyn GpuDevice>> {
        Box::pin(device(self.context.as_small(), lens))
    }

    fn write(&mut self, shared: usize, values: &[f32]) -> Result<()> {
        self.write(shared, values)
    }

    fn reset(&mut self, first: usize, lens: &[usize]) -> Result<()> {
        self.reset(first, lens)
    }

    fn copy(&mut self, pairs: &[(usize, usize)]) -> Result<()> {
        self.copy(pairs)
    }

    fn read(&mut self, shared: Range<usize>) -> Pending<'_, Vec<f32>> {
        Box::pin(self.read(shared))
    }

    fn start(&mut self, keys: &[Key], plan: &Planner, columns: &[Column]) -> Result<Started<'_>> {
        Ok(Box::new(self.start(keys, plan, columns)?))
    }
}

impl GpuRun for gpu::Run<'_> {
    fn step<'a>(&'a mut self, rows: &'a [u32]) -> Pending<'a, ()> {
        Box::pin(self.step(rows))
    }

    fn wait(&mut self) -> Pending<'_, ()> {
        Box::pin(self.wait())
    }

    fn result_so_far(&mut self, rows: usize, len: usize) -> Pending<'_, Vec<f32>> {
        Box::pin(self.result_so_far(rows, len))
    }

    fn result(&mut self, rows: usize, len: usize) -> Pending<'_, Vec<f32>> {
        Box::pin(self.result(rows, len))
    }

    fn shared(&mut self, index: usize) -> Pending<'_, Vec<f32>> {
        Box::pin(self.shared(index))
    }
}
