/** Checks the caller's arrays, and copies them into the two kinds that the engine takes. */

import { CoveyError } from "./error.js";

type Tensor = Float32Array<ArrayBuffer> | Int32Array<ArrayBuffer>;

/** The name is empty for a model's only input. */
export type PackedInputs = { name: string; values: Tensor }[];

export interface PackedData {
  inputs: PackedInputs;
  labels: Tensor | undefined;
  weights: Float32Array<ArrayBuffer> | undefined;
}

function invalid(message: string): CoveyError {
  return new CoveyError("invalid-data", message);
}

function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

function pack(name: string, values: unknown): Tensor {
  if (!isList(values)) throw invalid(`\`${name}\` must be a flat typed array`);
  // The tag also identifies an array that was made in another frame.
  const kind = Object.prototype.toString.call(values).slice("[object ".length, -1);
  if (kind.startsWith("Float")) return new Float32Array(values as ArrayLike<number>);
  if (/^(Int|Uint8|Uint16)/.test(kind)) return new Int32Array(values as ArrayLike<number>);

  const numbers = Float64Array.from(values, (value, index) => {
    if (typeof value === "number" || typeof value === "bigint") return Number(value);
    throw invalid(`\`${name}\` must be a flat array of numbers, and item ${index} is not a number`);
  });
  const unfit = numbers.findIndex((value) => (value | 0) !== value);
  if (unfit < 0) return new Int32Array(numbers);
  if (kind === "Array") return new Float32Array(numbers);
  throw invalid(`item ${unfit} of \`${name}\` does not fit a 32-bit integer`);
}

export function packInputs(x: unknown): PackedInputs {
  if (isList(x) || typeof x !== "object" || x === null) return [{ name: "", values: pack("x", x) }];
  return Object.entries(x).map(([name, values]) => ({ name, values: pack(`x.${name}`, values) }));
}

export function packData(data: unknown): PackedData {
  if (typeof data !== "object" || data === null) throw invalid("the data must be an object with `x` and `y`");
  const { x, y, weight, ...rest } = data as Record<string, unknown>;
  const [extra] = Object.keys(rest);
  if (extra !== undefined)
    throw invalid(`the data has \`${extra}\`, and may have only \`x\`, \`y\` and \`weight\``);
  const inputs = packInputs(x);
  if (inputs.every(({ values }) => values.length === 0)) throw invalid("there are no examples to train on");
  const labels = y === undefined ? undefined : pack("y", y);
  const weights = weight === undefined ? undefined : new Float32Array(pack("weight", weight));
  return { inputs, labels, weights };
}

/** What can be moved between threads instead of copied. */
export function buffersOf(value: unknown): ArrayBuffer[] {
  if (ArrayBuffer.isView(value)) return [value.buffer as ArrayBuffer];
  return typeof value === "object" && value !== null ? Object.values(value).flatMap(buffersOf) : [];
}
