/** Fits wgpu, which is written for the latest WebGPU, to older browsers. It runs in Covey's own worker. */

interface Descriptor {
  requiredLimits?: Record<string, number | undefined>;
}

interface Adapter {
  info?: { isFallbackAdapter?: boolean };
  isFallbackAdapter?: boolean;
  requestDevice(this: Adapter, descriptor: Descriptor): Promise<unknown>;
}

interface Gpu {
  requestAdapter(this: Gpu, options: unknown): Promise<Adapter | null>;
}

const classOf = <T>(object: T) => Object.getPrototypeOf(object) as T;

function fitAdapter(adapter: Adapter): void {
  // wgpu names every limit that it knows, and a browser gives no device if one is strange to it.
  // The engine needs more than the default of these two alone.
  adapter.requestDevice = (descriptor) => {
    const { maxBufferSize, maxStorageBufferBindingSize } = descriptor.requiredLimits ?? {};
    const requiredLimits = { maxBufferSize, maxStorageBufferBindingSize };
    return classOf(adapter).requestDevice.call(adapter, { ...descriptor, requiredLimits });
  };
  // Chrome has `info` from version 127, and `isFallbackAdapter` in it from 136.
  const isFallbackAdapter = adapter.info?.isFallbackAdapter ?? adapter.isFallbackAdapter;
  Object.defineProperty(adapter, "info", { value: { description: "", isFallbackAdapter } });
}

export function fitWebGpu(): void {
  const { gpu } = navigator as unknown as { gpu?: Gpu };
  if (!gpu) return;
  gpu.requestAdapter = async (options) => {
    const adapter = await classOf(gpu).requestAdapter.call(gpu, options);
    if (adapter) fitAdapter(adapter);
    return adapter;
  };
}
