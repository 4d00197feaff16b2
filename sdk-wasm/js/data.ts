/**
 * Hands the caller's data to the service without a long task on the caller's thread: a heading
 * first, and then pieces, as the service asks for them.
 */

import { asBytes, copyBytes, isList, kindOf, packTensors, type Tensors } from "./arrays.js";
import { CoveyError, describe, invalidData } from "./error.js";
import type { Pixels } from "./types.js";

/** The reader's limit, known here so that a larger file is refused before any request. */
const MOST_CSV_BYTES = 256 * 2 ** 20;
/** What one piece holds at most. */
const PIECE = { bytes: 2 ** 19, cells: 2 ** 13, pixels: 2 ** 19, images: 32 };

export type Cell = number | string | undefined;

type CsvHeading = { kind: "csv"; size: number; delimiter?: string; decimal?: string; encoding?: string };
export type Heading = Tensors | CsvHeading | { kind: "rows" | "images" };

export type CsvPiece = Blob | Uint8Array;
/** `names` has the columns that first appear in these rows. */
export type RowsPiece = { names: string[]; rows: unknown[][] };
export type ImagesPiece = { image: Blob | ImageBitmap | Pixels; label: Cell }[];

/** Gives the heading, then each piece, then undefined. */
export type Feed = () => Promise<unknown>;

/** Takes the first piece now, so that small data may change as soon as the call returns. */
function feed(heading: Heading | Promise<Heading>, pieces: Iterator<unknown, void> = [].values()): Feed {
  const ready = [heading, pieces.next().value].map((each) => Promise.resolve(each));
  // A failure is heard when the service asks, if it ever does.
  void Promise.allSettled(ready);
  return () => ready.shift() ?? Promise.resolve(pieces.next().value);
}

function isBlob(value: unknown): value is Blob {
  return ["Blob", "File"].includes(kindOf(value));
}

function* csvPieces(csv: string | Uint8Array): Generator<CsvPiece, void> {
  for (let start = 0, end; start < csv.length; start = end) {
    end = start + PIECE.bytes;
    if (typeof csv !== "string") yield csv.slice(start, end);
    else {
      // The two halves of a surrogate pair stay together.
      if ((csv.codePointAt(end - 1) ?? 0) > 0xffff) end++;
      yield new TextEncoder().encode(csv.slice(start, end));
    }
  }
}

function csvFeed({ csv, delimiter, decimal, encoding }: Record<string, unknown>): Feed {
  const source = isBlob(csv) || typeof csv === "string" ? csv : asBytes(csv);
  if (source === undefined) throw invalidData("`csv` must be a File, a Blob, bytes or text");
  const size = isBlob(source) ? source.size : source.length;
  if (size > MOST_CSV_BYTES)
    throw invalidData(`the CSV file has ${size} bytes, past the limit of ${MOST_CSV_BYTES / 2 ** 20} MiB`);
  const character = (name: string, value: unknown) => {
    if (value === undefined || (typeof value === "string" && value.length === 1)) return value;
    throw invalidData(`\`${name}\` must be one character`);
  };
  const dialect = { delimiter: character("delimiter", delimiter), decimal: character("decimal", decimal) };
  if (encoding !== undefined && typeof encoding !== "string")
    throw invalidData("`encoding` must be a string");
  // Text was decoded by the caller, and travels as UTF-8.
  const heading = { size, ...dialect, encoding: typeof source === "string" ? "utf-8" : encoding };
  return feed({ kind: "csv", ...heading }, isBlob(source) ? [source].values() : csvPieces(source));
}

function cell(value: unknown): Cell {
  if (value === null || value === undefined) return undefined;
  if (typeof value === "string") return value;
  // The reader refuses this text if its column is in use.
  if (!["number", "bigint", "boolean"].includes(typeof value)) return `[${kindOf(value)}]`;
  // A key may have more digits than a number holds.
  return typeof value === "bigint" && !Number.isSafeInteger(Number(value)) ? String(value) : Number(value);
}

/** A report keeps its lists, and its integers and booleans as they are, since they may be keys. */
function reported(value: unknown, isItem?: unknown): unknown {
  if (isList(value) && isItem === undefined) return Array.from(value, reported);
  // The statistics encoder refuses an object if its column is in use.
  return Object(value) === value || typeof value === "symbol" ? {} : (value ?? undefined);
}

function* rowsPieces(rows: unknown, name = "rows", read: typeof reported = cell): Generator<RowsPiece, void> {
  if (!Array.isArray(rows)) throw invalidData(`\`${name}\` must be an array of objects`);
  const columns = new Map<string, number>();
  for (let index = 0; index < rows.length;) {
    const piece: RowsPiece = { names: [], rows: [] };
    for (let count = 0; index < rows.length && count < PIECE.cells; index++, count += columns.size + 1) {
      const row: unknown = rows[index];
      if (typeof row !== "object" || row === null || isList(row))
        throw invalidData(`\`${name}[${index}]\` must be an object with a key for each column`);
      const cells: unknown[] = [];
      for (const [name, value] of Object.entries(row)) {
        if (!columns.has(name)) piece.names.push(name);
        const column = columns.get(name) ?? columns.size;
        columns.set(name, column);
        cells[column] = read(value);
        if (isList(value)) count += value.length;
      }
      piece.rows.push(cells);
    }
    yield piece;
  }
}

/**
 * A bitmap of an `img` is decoded on this thread, so a large one goes as its file, if the browser has
 * that at hand. Waits for the image to load.
 */
async function largeFile(image: HTMLImageElement): Promise<Blob | undefined> {
  if (image.loading === "lazy" && !image.complete) throw new Error("it is lazy, and has not loaded");
  await image.decode();
  if (image.naturalWidth * image.naturalHeight <= PIECE.pixels) return undefined;
  const file = await fetch(image.currentSrc, { mode: "same-origin", cache: "only-if-cached" })
    .then((response) => response.blob())
    .catch(() => undefined);
  // Only a page can draw SVG.
  return file && /^image\/(?!svg)/.test(file.type) ? file : undefined;
}

async function snapshot(image: unknown): Promise<Blob | ImageBitmap | Pixels> {
  if (isBlob(image)) return image;
  const { width, height, data } = Object(image) as Partial<ImageData>;
  if (/^Uint8/.test(kindOf(data)) && typeof width === "number" && typeof height === "number")
    return { width, height, data: await copyBytes(data as Uint8ClampedArray) };
  if (!/^(HTML(Image|Canvas|Video)Element|OffscreenCanvas|ImageBitmap)$/.test(kindOf(image)))
    throw new Error("it must be a File, a Blob, a canvas, an img, an ImageBitmap or an ImageData of bytes");
  const file = kindOf(image) === "HTMLImageElement" ? await largeFile(image as HTMLImageElement) : undefined;
  return file ?? createImageBitmap(image as ImageBitmapSource);
}

function* imagesPieces(images: unknown, labels: unknown): Generator<Promise<ImagesPiece>, void> {
  // A FileList is no array.
  if (isList(images) ? !Array.isArray(images) : typeof images !== "object" || !("length" in Object(images)))
    throw invalidData("`images` must be a list of images");
  const list = Array.from(images as ArrayLike<unknown>);
  if (labels !== undefined && (!isList(labels) || labels.length !== list.length))
    throw invalidData(`\`y\` must be a list with a label for each of the ${list.length} images`);
  const entry = async (index: number) => {
    const label = cell(labels?.[index]);
    const image = await snapshot(list[index]).catch((error: unknown) => {
      throw invalidData(`\`images[${index}]\` cannot be read: ${describe(error)}`);
    });
    return { image, label };
  };
  for (let index = 0; index < list.length;) {
    const piece = [];
    for (let pixels = 0; index < list.length && pixels < PIECE.pixels; index++) {
      const { width, height } = Object(list[index]) as ImageData;
      pixels += Math.max(width * height || 0, PIECE.pixels / PIECE.images);
      piece.push(entry(index));
    }
    yield Promise.all(piece);
  }
}

const KEYS = {
  csv: ["csv", "delimiter", "decimal", "encoding"],
  rows: ["rows"],
  images: ["images", "y"],
  x: ["x", "y", "weight"],
};

function feedOf(kind: keyof typeof KEYS, data: Record<string, unknown>, training: boolean): Feed {
  const keys = KEYS[kind];
  const extra = Object.keys(data).find((key) => data[key] !== undefined && !keys.includes(key));
  if (extra !== undefined)
    throw invalidData(`the data has \`${extra}\`, and with \`${kind}\` it may have only ${keys.join(", ")}`);
  try {
    if (kind === "x") return feed(packTensors(data, training));
    if (kind === "csv") return csvFeed(data);
    return feed({ kind }, kind === "rows" ? rowsPieces(data.rows) : imagesPieces(data.images, data.y));
  } catch (error) {
    // Such as a getter that throws, or a buffer that was transferred.
    throw error instanceof CoveyError ? error : invalidData(`\`${kind}\` cannot be read: ${describe(error)}`);
  }
}

function kindIn(data: unknown): keyof typeof KEYS | undefined {
  return (Object.keys(KEYS) as (keyof typeof KEYS)[]).find((key) => key in Object(data));
}

export function feedExamples(data: unknown): Feed {
  const kind = kindIn(data);
  if (!kind) throw invalidData("the data must be an object with `x` and `y`, `csv`, `rows` or `images`");
  return feedOf(kind, data as Record<string, unknown>, true);
}

export function feedRecords(records: unknown): Feed {
  const { rows = records } = Object(records) as { rows?: unknown };
  return feed({ kind: "rows" }, rowsPieces(rows, "records", reported));
}

/** A model may have an input named `images`, `rows` or `csv`, which numbers are then meant for. */
export function feedInputs(x: unknown, inputs: readonly { name: string }[]): Feed {
  const [kind, object] = [kindIn(x), x as Record<string, unknown>];
  const value = kind && object[kind];
  const isInput = inputs.some(({ name }) => name === kind) && isList(value) && typeof value[0] !== "object";
  return !kind || kind === "x" || isInput ? feedOf("x", { x }, false) : feedOf(kind, object, false);
}

/** What can be moved between threads instead of copied. */
export function buffersOf(value: unknown): Transferable[] {
  if (typeof value !== "object" || value === null) return [];
  if (ArrayBuffer.isView(value)) return [value.buffer as ArrayBuffer];
  return kindOf(value) === "ImageBitmap" ? [value] : Object.values(value).flatMap(buffersOf);
}
