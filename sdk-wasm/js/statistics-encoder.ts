/** Works out the totals of a client's records that a task's query asks for. docs/protocol.md gives the query. */

import type { Feed, RowsPiece } from "./data.js";
import { CoveyError, describe, invalidData } from "./error.js";

const TERMS = ["count", "sum", "squares", "logarithm", "negative", "zero", "bins"] as const;
const KINDS = ["float", "integer", "string"] as const;

interface Measure {
  column: string;
  kind: (typeof KINDS)[number];
  length: number | null;
  by: number | null;
  range: [number, number] | null;
  origin: number;
  step: number;
  log_origin: number;
  bin_width: number;
  frequent: boolean;
  parts: { term: (typeof TERMS)[number]; totals: number; wide: boolean; scale: number }[];
}

interface StatisticsQuery {
  noised: boolean;
  clamp: boolean;
  skip_missing: boolean;
  skip_unlisted: boolean;
  keys: [column: string, keys: string[]][];
  measures: Measure[];
}

type Records = Pick<RowsPiece, "names" | "rows">;

/** What `Answers` in Rust is made of: the numbers, the strings' keys, and their counts. */
type Answers = [Float64Array, Uint8Array, Float64Array];

/** With more, a total could overflow its lanes. */
const MOST_RECORDS = 2 ** 24;
const MOST_TOTALS = 100_000;
const GROUP_BYTES = 4;
/** Heartbeats and a stop get their turn after this many values. */
const SLICE = 2 ** 17;

const isBlank = (value: unknown) => value === undefined || value === "" || Number.isNaN(value);

/** The value as the task takes it, or as text what is wrong with it. */
function numberOf(value: unknown, { kind, range }: Measure, clamp: boolean): number | string {
  if (!range) return 0;
  const [low, high] = range;
  // `Number` would take "0x10" and " ", and an array of one.
  const isOdd = typeof value === "string" ? /^\s*$|[box]/i.test(value) : typeof value === "object";
  const number = isOdd ? NaN : Number(value);
  if (Number.isNaN(number)) return "is not a number";
  if (!clamp && (number < low || number > high)) return `is outside the range from ${low} to ${high}`;
  const clamped = Math.min(high, Math.max(low, number));
  return kind === "integer" && clamped % 1 ? "is not a whole number" : clamped;
}

/** Adds one value to the totals that begin `at`. */
function add(totals: bigint[], at: number, value: number, measure: Measure): void {
  const steps = BigInt(Math.round((value - measure.origin) / measure.step));
  for (const { term, totals: count } of measure.parts) {
    let [place, added] = [at, 1n];
    if (term === "sum") added = steps;
    else if (term === "squares") added = steps * steps;
    else if (term === "negative") added = BigInt(value < 0);
    else if (term === "zero") added = BigInt(value === 0);
    else if (term === "logarithm")
      added = BigInt(value && Math.round((Math.log(Math.abs(value)) - measure.log_origin) * 2 ** 40));
    else if (term === "bins") {
      // 0.3 / 0.1 is just under 3.
      const slack = measure.kind === "float" ? 1e-9 : 0;
      place += Math.min(
        count - 1,
        Math.floor((value - (measure.range?.[0] ?? 0)) / measure.bin_width + slack),
      );
    }
    totals[place] = (totals[place] ?? 0n) + added;
    at += count;
  }
}

/** One measure's totals as they are sent. */
function* numbersOf(totals: bigint[], parts: Measure["parts"], noised: boolean): Generator<number, void> {
  for (let at = 0; at < totals.length;)
    for (const part of parts)
      for (const total of totals.slice(at, (at += part.totals))) {
        if (noised) yield Number(total) * part.scale;
        else if (part.wide) yield* [BigInt.asUintN(48, total), total >> 48n].map(Number);
        else yield Number(total);
      }
}

/** A key is where its group's totals begin, and then its text, filled up with bytes of 255. */
function keysOf(strings: Map<string, number>, bytes: number): Uint8Array {
  const size = GROUP_BYTES + bytes;
  const keys = new Uint8Array(strings.size * size).fill(255);
  [...strings.keys()].forEach((key, index) => {
    new DataView(keys.buffer).setUint32(index * size, parseInt(key), true);
    keys.set(new TextEncoder().encode(key.slice(key.indexOf(" ") + 1)), index * size + GROUP_BYTES);
  });
  return keys;
}

async function fill(
  query: StatisticsQuery,
  { names, rows }: Records,
  capacity: number,
  bytes: number,
): Promise<Answers> {
  if (rows.length > MOST_RECORDS) throw invalidData(`a report may have ${MOST_RECORDS} records`);
  const [totals, numbers, strings] = [[] as bigint[], [] as number[], new Map<string, number>()];
  const [utf8, decoder] = [new TextEncoder(), new TextDecoder("utf-8", { ignoreBOM: true })];
  const room = new Uint8Array(bytes);
  let work = 0;
  for (const measure of query.measures) {
    const { column, kind, length, parts } = measure;
    // Under masks, nobody would see the wrong totals of a later release's operator.
    if (!KINDS.includes(kind) || parts.some(({ term }) => !TERMS.includes(term)))
      throw new RangeError("it needs a later release of Covey");
    const [by = "", keys = [""]] = query.keys[measure.by ?? -1] ?? [];
    const groups = new Map(keys.map((key, group) => [key, group]));
    const [own, keyed] = [names.indexOf(column), names.indexOf(by)];
    const [start, size] = [totals.length, parts.reduce((sum, part) => sum + part.totals, 0)];
    const cells = keys.length * (length ?? 1);
    if (!(start + cells * size <= MOST_TOTALS)) throw new RangeError("it has too many totals");
    for (let count = cells * size; count > 0; count--) totals.push(0n);

    for (const [index, row] of rows.entries()) {
      const fault = (name: string, value: unknown, problem: string) =>
        invalidData(
          `records[${index}].${name}` +
            (isBlank(value) ? " is missing" : `: ${JSON.stringify(String(value).slice(0, 60))} ${problem}`),
        );
      const [key, cell] = [measure.by === null ? "" : row[keyed], row[own]];
      const group = groups.get(String(key));
      if (group === undefined) {
        if (isBlank(key) ? query.skip_missing : query.skip_unlisted) continue;
        throw fault(by, key, "is not among the task's keys");
      }
      const isList = Array.isArray(cell);
      if (length && !isBlank(cell) && !(isList && cell.length === length))
        throw fault(column, cell, `is not an array of ${length}`);
      const values: unknown[] = isList && (length || kind === "string") ? cell : [cell];
      for (const [element, value] of values.entries()) {
        const name = values === cell ? `${column}[${element}]` : column;
        if (isBlank(value) && query.skip_missing) continue;
        const number = isBlank(value) ? "" : numberOf(value, measure, query.clamp);
        if (typeof number === "string") throw fault(name, value, number);
        const at = start + size * (length ? group * length + element : group);
        add(totals, at, number, measure);
        if (!measure.frequent) continue;
        const text = String(value);
        if (typeof value === "object") throw fault(name, value, "is not text");
        const { read, written } = utf8.encodeInto(text, room);
        if (read < text.length && !query.clamp) throw fault(name, value, `is longer than ${bytes} bytes`);
        // By its bytes, since texts that differ in half a surrogate pair are sent alike.
        const known = `${at} ${decoder.decode(room.subarray(0, written))}`;
        strings.set(known, (strings.get(known) ?? 0) + 1);
      }
      if ((work += values.length) > SLICE) await new Promise((resolve) => setTimeout(resolve, (work = 0)));
    }
    for (const number of numbersOf(totals.slice(start), parts, query.noised)) numbers.push(number);
  }
  if (!numbers.map(Math.fround).every(Number.isFinite)) throw new RangeError("a total is not finite");
  if (strings.size > capacity)
    throw invalidData(
      `the records have ${strings.size} distinct strings, and a cohort has room for ${capacity}`,
    );
  return [Float64Array.from(numbers), keysOf(strings, bytes), Float64Array.from(strings.values())];
}

export interface StatisticsEncoder {
  /** What `platform/page.rs` asks for a call's answers. It reads the records once. */
  answer(json: string, capacity: number, bytes: number, noised: boolean): Promise<Answers>;
  /** Why it answered with zeros. */
  fault?: CoveyError;
}

/** Under noise, records that do not fit fail the call only after it, out of the server's sight. */
export function statisticsEncoder(feed: Feed): StatisticsEncoder {
  let table: Promise<unknown> | undefined;
  let asked: string | undefined;
  return {
    async answer(json, capacity, bytes, noised) {
      // Whether the records fit a query is a bit about them, and many such bits would spell them out.
      const question = [json, capacity, bytes].join();
      if ((asked ??= question) !== question)
        throw new CoveyError("policy", "the task changed what it asks for during this call");
      const answer = async (records: Records) => {
        try {
          return await fill(JSON.parse(json) as StatisticsQuery, records, capacity, bytes);
        } catch (error) {
          if (error instanceof CoveyError) throw error;
          throw new CoveyError("protocol", `the task's query cannot be read: ${describe(error)}`);
        }
      };
      const none = await answer({ names: [], rows: [] });
      table ??= feed().then(feed);
      return (table as Promise<Records>).then(answer).catch((error: CoveyError) => {
        if (!noised || error.code === "callback" || error.code === "aborted") throw error;
        this.fault = error;
        return none;
      });
    },
  };
}
