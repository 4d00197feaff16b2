/** Receives what `data.ts` sends, beside the wasm module: reads files and decodes images for it. */

import type { Cell, CsvPiece, Feed, Heading, ImagesPiece, RowsPiece } from "./data.js";
import { describe, invalidData } from "./error.js";
import { pixelsOf } from "./pixels.js";
import type { Pixels } from "./types.js";

const FILE_SLICE = 2 ** 22;
const ORDER_MARKS = [
  { mark: [0xef, 0xbb, 0xbf], encoding: "utf-8" },
  { mark: [0xff, 0xfe], encoding: "utf-16le" },
  { mark: [0xfe, 0xff], encoding: "utf-16be" },
];

async function* pieces<T>(feed: Feed): AsyncGenerator<T, void> {
  for (let piece; (piece = await feed()) !== undefined;) yield piece as T;
}

async function* csvBytes(feed: Feed): AsyncGenerator<Uint8Array, void> {
  for await (const piece of pieces<CsvPiece>(feed)) {
    if (ArrayBuffer.isView(piece)) yield piece;
    else
      for (let start = 0; start < piece.size; start += FILE_SLICE) {
        const read = piece.slice(start, start + FILE_SLICE).arrayBuffer();
        yield new Uint8Array(
          await read.catch((error: unknown) => {
            throw invalidData(`the CSV file cannot be read: ${describe(error)}`);
          }),
        );
      }
  }
}

/** A byte-order mark outranks `encoding`, which a TextDecoder leaves to its caller. */
function decoderFor(start: Uint8Array, encoding: string): TextDecoder {
  const marked = ORDER_MARKS.find(({ mark }) => mark.every((byte, at) => start[at] === byte));
  try {
    return new TextDecoder(marked?.encoding ?? encoding);
  } catch {
    throw invalidData(`\`encoding\` must be a name such as "windows-1252" or "shift_jis", not "${encoding}"`);
  }
}

async function* asUtf8(
  file: AsyncIterable<Uint8Array>,
  encoding = "utf-8",
): AsyncGenerator<Uint8Array, void> {
  let decoder: TextDecoder | undefined;
  for await (const bytes of file) {
    decoder ??= decoderFor(bytes, encoding);
    yield new TextEncoder().encode(decoder.decode(bytes, { stream: true }));
  }
  yield new TextEncoder().encode(decoder?.decode());
}

async function* images(feed: Feed): AsyncGenerator<Pixels & { label: Cell }, void> {
  let index = 0;
  for await (const piece of pieces<ImagesPiece>(feed)) {
    for (const { image, label } of piece) {
      const pixels = await pixelsOf(image).catch((error: unknown) => {
        const name = "name" in image ? ` (${String(image.name)})` : "";
        throw invalidData(`\`images[${index}]\`${name} cannot be read: ${describe(error)}`);
      });
      yield { ...pixels, label };
      index++;
    }
  }
}

async function* rows(feed: Feed): AsyncGenerator<RowsPiece, void> {
  const table: RowsPiece = { names: [], rows: [] };
  for await (const piece of pieces<RowsPiece>(feed)) {
    for (const name of piece.names) table.names.push(name);
    for (const row of piece.rows) table.rows.push(row);
  }
  yield table;
}

/**
 * The feed that `bindings/examples.rs` reads: the heading, then UTF-8, one table, or images. It asks
 * for a file's text with the task's `encoding`.
 */
export function receive(feed: Feed): (encoding?: string) => Promise<unknown> {
  async function* items(): AsyncGenerator<unknown, void, string | undefined> {
    const heading = (await feed()) as Heading;
    const encoding = yield heading;
    if (heading.kind === "csv") yield* asUtf8(csvBytes(feed), heading.encoding ?? encoding);
    else if (heading.kind !== "tensors") yield* { rows, images }[heading.kind](feed);
  }
  const all = items();
  return async (encoding) => (await all.next(encoding)).value;
}
