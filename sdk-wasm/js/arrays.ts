/** Checks the caller's arrays, and copies them into the kinds that the engine takes. */

import { invalidData } from "./error.js";

type Tensor = Float32Array<ArrayBuffer> | Int32Array<ArrayBuffer>;

export interface Tensors {
  kind: "tensors";
  /** The name is empty for a model's only input. */
  inputs: { name: string; values: Tensor | BigInt64Array<ArrayBuffer> }[];
  labels?: Tensor;
  weights?: Tensor;
}

/** Work that yields wherever the caller's thread may do something else. */
type Sliced<T> = Generator<void, T>;

/** Values to copy, or to check one by one, in a few milliseconds on a phone. */
const COPIED = 2 ** 19;
const CHECKED = 2 ** 15;

/** Timers would do, but a hidden tab throttles them. */
function nextTask(): Promise<void> {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}

/** The first slice runs at once, so small arrays are copied, or refused, before this returns. */
function inSlices<T>(work: Sliced<T>): Promise<T> {
  const rest = async (step: IteratorResult<void, T>): Promise<T> => {
    for (; !step.done; step = work.next()) await nextTask();
    return step.value;
  };
  return rest(work.next());
}

export function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

/** Unlike `instanceof`, this also identifies an object that was made in another frame. */
export function kindOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice("[object ".length, -1);
}

export function asBytes(value: unknown): Uint8Array | undefined {
  if (ArrayBuffer.isView(value)) return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
  return kindOf(value) === "ArrayBuffer" ? new Uint8Array(value as ArrayBuffer) : undefined;
}

function* copy<T extends Tensor | Uint8Array>(
  source: Tensor | Uint8Array | Uint8ClampedArray,
  target: T,
): Sliced<T> {
  for (let start = 0; start < source.length; start += COPIED) {
    if (start > 0) yield;
    target.set(source.subarray(start, start + COPIED), start);
  }
  return target;
}

export function copyBytes(bytes: Uint8Array | Uint8ClampedArray): Promise<Uint8Array> {
  return inSlices(copy(bytes, new Uint8Array(bytes.length)));
}

function* tensor(name: string, values: unknown): Sliced<Tensor> {
  if (!isList(values)) throw invalidData(`\`${name}\` must be a flat typed array`);
  const [kind, { length }] = [kindOf(values), values];
  if (kind.startsWith("Float")) return yield* copy(values as Tensor, new Float32Array(length));
  if (/^(Int|Uint8|Uint16)/.test(kind)) return yield* copy(values as Tensor, new Int32Array(length));

  const [integers, floats] = [new Int32Array(length), new Float32Array(kind === "Array" ? length : 0)];
  let whole = true;
  for (let index = 0; index < length; index++) {
    if (index > 0 && index % CHECKED === 0) yield;
    const value = values[index];
    if (typeof value !== "number" && typeof value !== "bigint")
      throw invalidData(`\`${name}\` must be a flat array of numbers, and item ${index} is not a number`);
    const number = (integers[index] = Number(value));
    whole &&= integers[index] === number;
    if (kind === "Array") floats[index] = number;
    else if (!whole) throw invalidData(`item ${index} of \`${name}\` does not fit a 32-bit integer`);
  }
  return whole ? integers : floats;
}

/** An input may hold keys, which need 64 bits. A number past 2⁵³ has lost some, and stays a float. */
function* input(name: string, values: unknown): Sliced<Tensors["inputs"][number]["values"]> {
  if (!isList(values) || !/^(Big|Uint32|Array)/.test(kindOf(values))) return yield* tensor(name, values);
  const wide = new BigInt64Array(values.length);
  for (let index = 0; index < values.length; index++) {
    if (index > 0 && index % CHECKED === 0) yield;
    const value = values[index];
    if (typeof value !== "bigint" && !Number.isSafeInteger(value)) return yield* tensor(name, values);
    const whole = (wide[index] = BigInt(value as bigint | number));
    if (whole >= 2n ** 64n || whole < -(2n ** 63n))
      throw invalidData(`item ${index} of \`${name}\` does not fit 64 bits`);
  }
  return wide;
}

function* tensors(x: unknown, y: unknown, weight: unknown, training: boolean): Sliced<Tensors> {
  const named = !isList(x) && typeof x === "object" && x !== null;
  const inputs = [];
  for (const [name, values] of named ? Object.entries(x) : [["", x] as const])
    inputs.push({ name, values: yield* input(named ? `x.${name}` : "x", values) });
  if (training && inputs.every(({ values }) => values.length === 0))
    throw invalidData("there are no examples to train on");
  const labels = y === undefined ? undefined : yield* tensor("y", y);
  const weights = weight === undefined ? undefined : yield* tensor("weight", weight);
  return { kind: "tensors", inputs, labels, weights };
}

export function packTensors({ x, y, weight }: Record<string, unknown>, training: boolean): Promise<Tensors> {
  return inSlices(tensors(x, y, weight, training));
}
