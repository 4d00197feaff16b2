//! Dispatches with their pipelines, settings and bind groups made in advance.

use std::num::NonZeroU64;

use super::context::{Buffer, Context};
use super::launch::{Launch, MOST_TURNS, Stage};
use super::shader;
use crate::error::{Error, Result};
use crate::plan::{A, B, Feed, Local, Plan, SCALE, Slot, SlotOffset};

/// The words between places at which a buffer can be bound. One call's settings fit in as many.
pub const ALIGNMENT: usize = 64;

/// A buffer, and where in it a tensor starts.
pub type Operand<'a> = (&'a Buffer, usize);

pub struct Request<'a> {
    pub launch: Launch,
    pub inputs: [Option<Operand<'a>>; 5],
    pub out: Operand<'a>,
}

pub struct Dispatches {
    list: Vec<(wgpu::ComputePipeline, wgpu::BindGroup, [u32; 2])>,
    _settings: Buffer,
}

impl Dispatches {
    pub fn new(context: &Context, requests: &[Request]) -> Result<Self> {
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::STORAGE;
        let settings = context.buffer(requests.len().max(1) * ALIGNMENT, usage)?;
        let mut words: Vec<u32> = Vec::new();
        let mut list = Vec::new();
        for Request { launch, inputs, out } in requests {
            let start = words.len();
            let offsets = inputs.map(|input| input.map_or(0, |(_, offset)| offset));
            let given =
                inputs.iter().rev().fold(0, |bits, one| 2 * bits + usize::from(one.is_some()));
            let Launch { items, team, parts, .. } = *launch;
            let places = [out.1, given, items, team.lanes, team.apart, parts.count, parts.span];
            let fields = [&offsets[..], &places, &launch.settings].concat();
            words.extend(fields.iter().map(|&field| field as u32));
            words.resize(start + ALIGNMENT, 0);

            // An input that the call leaves out is never read, but something must be bound to it.
            let inputs = inputs.map(|input| input.map_or(&settings, |(buffer, _)| buffer));
            let mut bindings = vec![part(&settings, start, ALIGNMENT)];
            let buffers = [out.0].into_iter().chain(inputs);
            bindings.extend(buffers.map(|buffer| buffer.as_entire_buffer_binding()));
            let group = bind(context, &context.call_layout, bindings);
            list.push((context.pipeline(launch), group, launch.grid()));
        }
        context.write(&settings, &words);
        Ok(Self { list, _settings: settings })
    }

    pub fn record(&self, pass: &mut wgpu::ComputePass) {
        for (pipeline, group, [width, height]) in &self.list {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups(*width, *height, 1);
        }
    }
}

/// `len` words of a buffer, from word `start` on.
pub fn part(buffer: &Buffer, start: usize, len: usize) -> wgpu::BufferBinding<'_> {
    wgpu::BufferBinding { buffer, offset: 4 * start as u64, size: NonZeroU64::new(4 * len as u64) }
}

pub fn bind(
    context: &Context,
    layout: &wgpu::BindGroupLayout,
    buffers: Vec<wgpu::BufferBinding>,
) -> wgpu::BindGroup {
    let entry = |(binding, buffer)| wgpu::BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(buffer),
    };
    let entries: Vec<_> = (0..).zip(buffers).map(entry).collect();
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
    context.device.create_bind_group(&descriptor)
}

/// A plan on the device.
pub struct Program {
    pub calls: Dispatches,
    pub locals: Vec<Buffer>,
    pub feeds: Vec<Feed>,
    pub results: Vec<usize>,
    pub work: u64,
}

impl Program {
    pub fn new(context: &Context, shared: &[Buffer], plan: Plan) -> Result<Self> {
        let mut locals = Vec::new();
        for local in &plan.locals {
            let buffer = context.storage(local.len())?;
            if let Local::Constant(values) = local {
                context.write(&buffer, values);
            }
            locals.push(buffer);
        }
        let mut launches = Vec::new();
        for call in &plan.calls {
            let all = shader::launches(&call.kernel, call.inputs[SCALE].is_some(), context.adapter);
            launches.extend(all.into_iter().map(|launch| (call, launch)));
        }
        let parts = launches.iter().map(|(_, launch)| match launch.stage {
            Stage::First(len) => len,
            _ => 1,
        });
        locals.push(context.storage(parts.max().unwrap_or(1))?);
        let parts = (&locals[plan.locals.len()], 0);

        let operand = |SlotOffset { slot, offset }| match slot {
            Slot::Shared(index) => (&shared[index], offset),
            Slot::Local(index) => (&locals[index], offset),
        };
        let mut requests = Vec::new();
        for (call, launch) in launches {
            if context.cuts_loops && launch.turns > MOST_TURNS {
                return Err(Error::BackendUnavailable(format!(
                    "this software adapter would cut the loops of the \"{}\" kernel short; \
                     use smaller batches or the CPU",
                    launch.entry
                )));
            }
            let (mut inputs, mut out) =
                (call.inputs.map(|one| one.map(operand)), operand(call.out));
            if launch.swaps {
                inputs.swap(A, B);
            }
            match launch.stage {
                Stage::Only => {}
                Stage::First(_) => {
                    (inputs, out) = ([inputs[A], inputs[B], None, None, None], parts)
                }
                Stage::Second => inputs[A] = Some(parts),
            }
            requests.push(Request { launch, inputs, out });
        }
        let calls = Dispatches::new(context, &requests)?;
        Ok(Self { calls, locals, work: plan.work(), feeds: plan.feeds, results: plan.results })
    }
}
