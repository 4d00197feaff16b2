//! The wgpu device: its buffers and pipelines, waiting for it, and hearing of its failures.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use futures_channel::oneshot;
use wgpu::BufferUsages as Usage;

use super::launch::Launch;
use super::sums::Adapter;
use crate::error::{Error, Result};

/// A buffer that is freed when dropped. A browser would otherwise wait for its garbage collector.
pub struct Buffer(wgpu::Buffer);

impl Deref for Buffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.0.destroy();
    }
}

/// Its clones are the same device.
#[derive(Clone)]
pub struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub adapter: Adapter,
    /// Whether it may be lavapipe, which ends a thread's loops early without an error.
    pub cuts_loops: bool,
    /// The most values that one buffer may hold.
    pub largest_buffer: usize,
    /// A call's settings, output and inputs, as in `common.wgsl`.
    pub call_layout: wgpu::BindGroupLayout,
    /// The rows of a batch, as in `feed.wgsl`.
    pub batch_layout: wgpu::BindGroupLayout,
    owner: Arc<Owner>,
    /// The first failure. After it nothing on the device can be trusted.
    failure: Arc<OnceLock<Error>>,
}

/// Destroys the device when the last context is dropped.
struct Owner {
    device: wgpu::Device,
    /// By entry point and `SIDE`.
    pipelines: Mutex<Vec<(&'static str, usize, wgpu::ComputePipeline)>>,
    /// Natively wgpu reports an error within the call that caused it.
    #[cfg(target_arch = "wasm32")]
    scopes: super::scopes::Scopes,
}

impl Context {
    pub async fn new() -> Result<Self> {
        let unavailable = |cause: String| Error::BackendUnavailable(cause);
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let adapter = instance.request_adapter(&wgpu::RequestAdapterOptions::default()).await;
        let adapter = adapter.map_err(|_| unavailable("there is no WebGPU adapter here".into()))?;

        let offered = adapter.limits();
        // A browser is asked for the first two alone, by `sdk-wasm/js/webgpu.ts`.
        let required_limits = wgpu::Limits {
            max_buffer_size: offered.max_buffer_size,
            max_storage_buffer_binding_size: offered.max_storage_buffer_binding_size,
            max_storage_buffers_per_shader_stage: 7,
            max_compute_workgroup_storage_size: 16_384,
            ..wgpu::Limits::downlevel_defaults()
        };
        let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        let (device, queue) = adapter
            .request_device(&descriptor)
            .await
            .map_err(|cause| unavailable(format!("the WebGPU adapter gave no device ({cause})")))?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| Error::DeviceLost(error.to_string()));
        }));
        device.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| Error::DeviceLost(message));
        });

        #[allow(clippy::arc_with_non_send_sync, reason = "natively it is both")]
        let owner = Arc::new(Owner {
            device: device.clone(),
            pipelines: Mutex::default(),
            #[cfg(target_arch = "wasm32")]
            scopes: Default::default(),
        });
        #[cfg(target_arch = "wasm32")]
        owner.scopes.renew(&device);

        let storage = |read_only| wgpu::BufferBindingType::Storage { read_only };
        let mut call = vec![wgpu::BufferBindingType::Uniform, storage(false)];
        call.extend([storage(true); 5]);
        let bytes = offered.max_buffer_size.min(offered.max_storage_buffer_binding_size);
        let is_hardware = adapter.get_info().device_type != wgpu::DeviceType::Cpu;
        Ok(Self {
            adapter: if is_hardware { Adapter::HARDWARE } else { Adapter::Software },
            cuts_loops: !is_hardware,
            largest_buffer: (bytes.min(u32::MAX.into()) / 4) as usize,
            call_layout: layout(&device, &call, false),
            batch_layout: layout(&device, &[storage(true)], true),
            owner,
            failure,
            device,
            queue,
        })
    }

    /// The same device, with its work shaped as if two workgroups filled it.
    pub fn as_small(&self) -> Self {
        let is_software = self.adapter == Adapter::Software;
        Self { adapter: if is_software { self.adapter } else { Adapter::SMALL }, ..self.clone() }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A buffer of `len` four-byte values, all zero.
    pub fn buffer(&self, len: usize, usage: Usage) -> Result<Buffer> {
        let largest = self.largest_buffer;
        if len > largest {
            return Err(Error::BackendUnavailable(format!(
                "a tensor has {len} values, and this GPU takes at most {largest}; use smaller \
                 batches or the CPU"
            )));
        }
        Ok(Buffer(self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4 * len as u64,
            usage: usage | Usage::COPY_DST,
            mapped_at_creation: false,
        })))
    }

    pub fn storage(&self, len: usize) -> Result<Buffer> {
        self.buffer(len, Usage::STORAGE | Usage::COPY_SRC)
    }

    /// Takes effect before the next submission, and after all earlier ones.
    pub fn write<T: bytemuck::Pod>(&self, buffer: &Buffer, values: &[T]) {
        self.queue.write_buffer(buffer, 0, bytemuck::cast_slice(values));
    }

    /// Compiles an entry point the first time that it is needed.
    pub fn pipeline(&self, launch: &Launch) -> wgpu::ComputePipeline {
        let mut pipelines = self.owner.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        let Launch { source, entry, side, .. } = *launch;
        if let Some((.., found)) = pipelines.iter().find(|one| (one.0, one.1) == (entry, side)) {
            return found.clone();
        }
        let module = self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: Some(entry),
            source: wgpu::ShaderSource::Wgsl(format!("const SIDE = {side}u;\n{source}").into()),
        });
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&self.call_layout), Some(&self.batch_layout)],
            immediate_size: 0,
        });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(entry),
            layout: Some(&layout),
            module: &module,
            entry_point: Some(entry),
            compilation_options: wgpu::PipelineCompilationOptions {
                // Every shader writes its workgroup memory before it reads it.
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        pipelines.push((entry, side, pipeline.clone()));
        pipeline
    }

    /// Waits for everything that has been submitted.
    pub async fn wait(&self) -> Result<()> {
        let (sender, receiver) = oneshot::channel();
        self.queue.on_submitted_work_done(move || sender.send(()).unwrap_or(()));
        self.settle(receiver).await?;
        self.verify().await
    }

    /// The first `len` values of each buffer, end to end.
    pub async fn read(&self, parts: &[(&Buffer, usize)]) -> Result<Vec<f32>> {
        self.fetch(&self.copy_out(parts)?).await
    }

    /// Copies the first `len` values of each buffer to where [`Self::fetch`] can read them.
    pub fn copy_out(&self, parts: &[(&Buffer, usize)]) -> Result<Vec<Buffer>> {
        self.check()?;
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut copies = Vec::new();
        for &(buffer, len) in parts {
            let copy = self.buffer(len, Usage::MAP_READ)?;
            encoder.copy_buffer_to_buffer(buffer, 0, &copy, 0, 4 * len as u64);
            copies.push(copy);
        }
        self.queue.submit([encoder.finish()]);
        Ok(copies)
    }

    pub async fn fetch(&self, copies: &[Buffer]) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(copies.iter().map(|one| one.size() as usize / 4).sum());
        // All the mappings are asked for before any is awaited, so they share one round trip.
        let mut receivers = Vec::new();
        for copy in copies {
            let (sender, receiver) = oneshot::channel();
            copy.map_async(wgpu::MapMode::Read, .., move |done| sender.send(done).unwrap_or(()));
            receivers.push(receiver);
        }
        for (copy, receiver) in copies.iter().zip(receivers) {
            self.settle(receiver).await?.map_err(|cause| self.fail(cause.to_string()))?;
            let view = copy.get_mapped_range(..).map_err(|cause| self.fail(cause.to_string()))?;
            values.extend(view.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        }
        self.verify().await.map(|()| values)
    }

    /// Fails if anything so far has failed. Work that a device skipped leaves values that look fine.
    async fn verify(&self) -> Result<()> {
        #[cfg(target_arch = "wasm32")]
        {
            self.owner.scopes.renew(&self.device);
            if let Some(error) = self.owner.scopes.error().await {
                return Err(self.fail(error.to_string()));
            }
        }
        self.check()
    }

    /// Awaits a callback. Natively that blocks the thread, since only polling runs callbacks.
    async fn settle<T>(&self, receiver: oneshot::Receiver<T>) -> Result<T> {
        self.check()?;
        if cfg!(not(target_arch = "wasm32")) {
            let polled = self.device.poll(wgpu::PollType::wait_indefinitely());
            polled.map_err(|cause| self.fail(cause.to_string()))?;
            self.check()?;
        }
        let value = receiver.await.map_err(|_| self.fail("it dropped its work".into()))?;
        self.check().map(|()| value)
    }

    fn fail(&self, cause: String) -> Error {
        self.failure.get_or_init(|| Error::DeviceLost(cause)).clone()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.device.destroy();
    }
}

fn layout(
    device: &wgpu::Device,
    kinds: &[wgpu::BufferBindingType],
    has_dynamic_offset: bool,
) -> wgpu::BindGroupLayout {
    let entry = |(binding, &ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(kinds).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
