/** A chart of figures by version, as lines or stacked bars. Its legend reads out the step under the cursor. */

import { html, show, svg } from "./dom.js";
import { count } from "./format.js";
import { isTrained } from "./history.js";

/** @typedef {{ name: string, points: Map<number, number> }} Series Values by version. */
/** @typedef {{ version: number, round: number, origin: string }} Step A place along the chart. */
/** @typedef {{ mean: number, low: number, high: number }} Spread */
/** @typedef {{ first: number, last: number, values: (Spread | undefined)[] }} Bucket Of steps, by index. */

const HEIGHT = 200;
const MARGIN = { top: 8, right: 14, bottom: 22, left: 58 };
const LABEL_WIDTH = 40;
const COLOURS = 6;

/**
 * Round numbers that cover a range in about `wanted` steps.
 * @param {number} low
 * @param {number} high
 * @param {number} wanted
 * @param {number} finest The smallest step allowed.
 */
function ticks(low, high, wanted, finest) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / wanted, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step);
  const steps = Math.max(Math.ceil(high / step) - first, 1);
  return Array.from({ length: steps + 1 }, (_, i) => (first + i) * step);
}

/**
 * Groups the steps into at most `most` buckets, so that the drawing's size does not grow with a task's age.
 * Buckets are counted from the first step, so that a new one changes only the last.
 * @param {Series[]} series
 * @param {Step[]} steps
 * @param {number} most
 * @returns {Bucket[]}
 */
function group(series, steps, most) {
  const size = Math.ceil(steps.length / most);
  const buckets = [];
  for (let start = 0; start < steps.length; start += size) {
    const own = steps.slice(start, start + size);
    const values = series.map(({ points }) => {
      let [sum, seen, low, high] = [0, 0, Infinity, -Infinity];
      for (const { version } of own) {
        const value = points.get(version);
        if (value === undefined) continue;
        [sum, seen, low, high] = [sum + value, seen + 1, Math.min(low, value), Math.max(high, value)];
      }
      return seen ? { mean: sum / seen, low, high } : undefined;
    });
    if (values.some(Boolean)) buckets.push({ first: start, last: start + own.length - 1, values });
  }
  return buckets;
}

/** @param {(Spread | undefined)[]} values */
const total = (values) => values.reduce((sum, value) => sum + (value?.mean ?? 0), 0);

/** @param {number} index */
const colour = (index) => `series-${index % COLOURS}`;

/** @typedef {{ x: (step: number) => number, y: (value: number) => number }} Scales */

/**
 * A line through each bucket's mean, in a band from its lowest value to its highest.
 * @param {Bucket[]} buckets
 * @param {number} index
 * @param {Scales} scales
 */
function line(buckets, index, { x, y }) {
  const points = buckets.flatMap(({ first, last, values }) => {
    const value = values[index];
    return value ? [{ at: x((first + last) / 2), ...value }] : [];
  });
  /** @param {keyof Spread} key */
  const trace = (key) => points.map((point) => `${point.at},${y(point[key])}`);
  const dots = points.length <= 30 ? points : [];
  return svg(
    "g",
    { class: colour(index) },
    svg("polygon", { class: "band", points: [...trace("high"), ...trace("low").reverse()].join(" ") }),
    svg("polyline", { points: trace("mean").join(" ") }),
    ...dots.map(({ at, mean }) => svg("circle", { cx: at, cy: y(mean), r: 2.5 })),
  );
}

/**
 * @param {Bucket[]} buckets
 * @param {number} index
 * @param {Scales} scales
 */
function bars(buckets, index, { x, y }) {
  const boxes = buckets.map(({ first, last, values }) => {
    const [bottom, top] = [total(values.slice(0, index)), total(values.slice(0, index + 1))];
    return `M${x(first - 0.5) + 0.5},${y(bottom)}V${y(top)}H${x(last + 0.5) - 0.5}V${y(bottom)}Z`;
  });
  return svg("path", { class: colour(index), d: boxes.join("") });
}

/** @param {Step[]} steps */
function describe(steps) {
  const [first, last] = [steps[0], steps.at(-1)];
  if (!first || !last) return "latest";
  if (first !== last) {
    return first.round === last.round
      ? `mean of versions ${count(first.version)}–${count(last.version)}`
      : `mean of rounds ${count(first.round)}–${count(last.round)}`;
  }
  const round = `round ${count(first.round)}`;
  return isTrained(first) ? round : `version ${count(first.version)}, after ${round}`;
}

export class Chart {
  #plot = svg("svg", { height: HEIGHT, "aria-hidden": "true" });
  #drawing = svg("g");
  #cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
  #legend = html("ul", { class: "legend", "aria-hidden": "true" });
  #where = html("span", { class: "note", "aria-hidden": "true" });
  #area;
  #options;
  /** @type {Series[]} */
  #series = [];
  /** @type {Step[]} */
  #steps = [];
  /** @type {Bucket[]} */
  #buckets = [];
  /** @type {Scales["x"]} */
  #x = () => 0;
  /** @type {number | undefined} The step under the cursor. Without one, the legend has the latest values. */
  #chosen;

  /**
   * @param {{ title: string, format: import("./format.js").Format, stacked?: boolean, finest?: number }} options
   */
  constructor(options) {
    this.#options = options;
    this.#plot.append(this.#drawing, this.#cursor);
    // As a slider over rounds, it has its values spoken as the arrow keys move.
    this.#area = html("div", { class: "plot", role: "slider", tabindex: 0, "aria-label": options.title });
    this.#area.append(this.#plot);
    const caption = html("figcaption", {}, html("h3", {}, options.title), this.#where);
    this.element = html("figure", { class: "card chart" }, caption, this.#legend, this.#area);

    new ResizeObserver(() => this.#draw()).observe(this.#area);
    this.#area.addEventListener("keydown", (event) => this.#press(event));
    for (const type of /** @type {const} */ (["pointerdown", "pointermove"])) {
      this.#area.addEventListener(type, ({ clientX }) => {
        const at = clientX - this.#area.getBoundingClientRect().left;
        this.#choose(this.#buckets.findLast(({ first }) => this.#x(first - 0.5) <= at) ?? this.#buckets[0]);
      });
    }
    for (const type of ["mouseleave", "blur"]) this.#area.addEventListener(type, () => this.#choose());
  }

  /**
   * @param {Series[]} series Their order gives their colours.
   * @param {Step[]} steps Those to show, oldest first.
   */
  set(series, steps) {
    // The cursor stays on its version while older steps leave the chart.
    const chosen = this.#steps[this.#chosen ?? -1]?.version;
    if (chosen !== undefined)
      this.#chosen = Math.max(
        0,
        steps.findLastIndex(({ version }) => version <= chosen),
      );
    [this.#series, this.#steps] = [series, steps];
    this.#draw();
  }

  #draw() {
    const { format, stacked, finest = 0 } = this.#options;
    const steps = this.#steps;
    const width = this.#area.clientWidth - MARGIN.left - MARGIN.right;
    if (width <= 0) return;
    const buckets = group(this.#series, steps, Math.ceil(width / (stacked ? 6 : 3)));
    const extremes = buckets.flatMap(({ values }) =>
      stacked ? [0, total(values)] : values.flatMap((value) => (value ? [value.low, value.high] : [])),
    );
    const levels = buckets.length ? ticks(Math.min(...extremes), Math.max(...extremes), 5, finest) : [];
    const [low = 0, high = 1] = [levels[0], levels.at(-1)];
    const bottom = HEIGHT - MARGIN.bottom;
    /** @type {Scales} */
    const scales = {
      x: (step) => MARGIN.left + ((step + 0.5) / steps.length) * width,
      y: (value) => bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top),
    };
    const { x, y } = scales;
    const rounds = ticks(steps[0]?.round ?? 0, steps.at(-1)?.round ?? 0, width / 70, 1)
      .map((round) => ({ round, step: steps.findIndex((each) => each.round === round) }))
      .filter(({ step }) => step >= 0);
    // Many pushes can squeeze the rounds together, and their labels must not overlap.
    let free = 0;
    const labels = rounds.flatMap(({ round, step }) => {
      if (x(step) < free) return [];
      free = x(step) + LABEL_WIDTH;
      return svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, count(round));
    });
    show(
      this.#drawing,
      ...levels.flatMap((level) => [
        svg("line", { x1: MARGIN.left, x2: MARGIN.left + width, y1: y(level), y2: y(level) }),
        svg("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, format(level)),
      ]),
      ...labels,
      ...this.#series.map((_, index) => (stacked ? bars : line)(buckets, index, scales)),
    );
    [this.#buckets, this.#x] = [buckets, x];
    this.#choose(this.#current());
  }

  #current() {
    const chosen = this.#chosen;
    return chosen === undefined ? undefined : this.#buckets.find(({ last }) => last >= chosen);
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const end = this.#buckets.length - 1;
    const current = this.#current();
    const at = current ? this.#buckets.indexOf(current) : end;
    const to = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      PageDown: at - 10,
      PageUp: at + 10,
      Home: 0,
      End: end,
    }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#choose(this.#buckets[Math.max(0, Math.min(to, end))]);
  }

  /** @param {Bucket} [bucket] */
  #choose(bucket) {
    this.#chosen = bucket?.first;
    const where = describe(bucket ? this.#steps.slice(bucket.first, bucket.last + 1) : []);
    const readings = this.#series.flatMap(({ name, points }, index) => {
      const value = bucket ? bucket.values[index]?.mean : [...points.values()].at(-1);
      return points.size ? [{ name, index, text: this.#options.format(value) }] : [];
    });
    show(this.#where, where);
    show(
      this.#legend,
      ...readings.map(({ name, index, text }) =>
        html("li", { class: colour(index) }, html("span", {}, name), " ", html("b", {}, text)),
      ),
    );
    this.#cursor.setAttribute(
      "transform",
      `translate(${bucket ? this.#x((bucket.first + bucket.last) / 2) : -10})`,
    );
    Object.assign(this.#area, {
      ariaValueMin: this.#steps[0]?.round,
      ariaValueMax: this.#steps.at(-1)?.round,
      ariaValueNow: this.#steps.at(bucket?.last ?? -1)?.round,
      ariaValueText: `${where}: ${readings.map(({ name, text }) => `${name} ${text}`).join(", ")}`,
    });
  }
}
