/** A chart of figures by version, as lines or stacked bars. Its legend reads out the step under the cursor. */

import { html, show } from "./dom.js";
import { count } from "./format.js";
import { isTrained } from "./history.js";
import { Plot } from "./plot.js";

/**
 * @typedef {object} Series
 * @property {string} name
 * @property {Map<number, number>} points Values by version.
 * @property {Map<number, number>} [errors] The standard errors of those that have noise.
 */
/** @typedef {{ version: number, round: number, origin: string }} Step A place along the chart. */
/** @typedef {{ mean: number, low: number, high: number, error: number }} Spread */
/** @typedef {{ first: number, last: number, values: (Spread | undefined)[] }} Bucket Of steps, by index. */

/**
 * @typedef {object} Options
 * @property {string} title
 * @property {import("./format.js").Format} format
 * @property {(value: number, error: number) => string} [estimate] For a value with noise.
 * @property {boolean} [stacked]
 * @property {object} [axis] Plotly's settings for the axis of values.
 */

const [MOST_POINTS, MOST_BARS, MOST_DOTS] = [200, 50, 30];
const COLOURS = 6;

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
    const values = series.map(({ points, errors }) => {
      let [sum, seen, low, high, noise] = [0, 0, Infinity, -Infinity, 0];
      for (const { version } of own) {
        const value = points.get(version);
        if (value === undefined) continue;
        [sum, seen, low, high] = [sum + value, seen + 1, Math.min(low, value), Math.max(high, value)];
        noise = Math.hypot(noise, errors?.get(version) ?? 0);
      }
      return seen ? { mean: sum / seen, low, high, error: noise / seen } : undefined;
    });
    if (values.some(Boolean)) buckets.push({ first: start, last: start + own.length - 1, values });
  }
  return buckets;
}

/** @param {number} index */
const colour = (index) => `series-${index % COLOURS}`;

/**
 * Where a bucket lies on the axis, which is at its round until a push takes a step of its own.
 * @param {Bucket} bucket
 * @param {Step[]} steps
 */
const place = ({ first, last }, steps) => (steps[0]?.round ?? 0) + (first + last) / 2;

/**
 * A series as bars, or as a line through each bucket's mean in a band from its lowest value to its highest.
 * A mean with noise has a bar of one standard error to either side.
 * @param {(Spread & { x: number, width: number })[]} points
 * @param {string} color
 * @param {boolean} [stacked]
 * @returns {object[]}
 */
function traces(points, color, stacked) {
  // The axis would magnify the rounding errors of a flat line's means.
  const [x, y] = [points.map(({ x }) => x), points.map(({ mean }) => Number(mean.toPrecision(10)))];
  // The legend is the tooltip.
  const shared = { x, y, hoverinfo: "none", marker: { color, size: 5 } };
  if (stacked) return [{ ...shared, type: "bar", width: points.map(({ width }) => 0.85 * width) }];
  const errors = points.map(({ error }) => error);
  const line = {
    ...shared,
    mode: x.length > MOST_DOTS ? "lines" : "lines+markers",
    line: { color, width: 2 },
    error_y: { visible: errors.some(Boolean), array: errors, color, thickness: 1.5, width: 3 },
  };
  if (points.every(({ low, high }) => low === high)) return [line];
  const outline = [...points.map(({ high }) => high), ...points.map(({ low }) => low).reverse()];
  const band = { x: [...x, ...x.toReversed()], y: outline, mode: "none", fill: "toself", fillcolor: color };
  return [{ ...band, opacity: 0.2, hoverinfo: "skip" }, line];
}

/** @param {Step[]} steps */
function axisOf(steps) {
  const start = steps[0]?.round ?? 0;
  const labels = steps.map((step, i) => [
    start + i,
    isTrained(step) ? count(step.round) : `v${step.version}`,
  ]);
  return {
    range: [start - 0.5, start + steps.length - 0.5],
    // No more than there are steps, so that none falls between two.
    nticks: Math.min(steps.length, 7),
    tickformat: "d",
    labelalias: Object.fromEntries(labels),
  };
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
  #legend = html("ul", { class: "legend", "aria-hidden": "true" });
  #where = html("span", { class: "note", "aria-hidden": "true" });
  #area;
  #plot;
  #options;
  /** @type {Series[]} */
  #series = [];
  /** @type {Step[]} */
  #steps = [];
  /** @type {Bucket[]} */
  #buckets = [];
  /** @type {number | undefined} The step under the cursor. Without one, the legend has the latest values. */
  #chosen;

  /** @param {Options} options */
  constructor(options) {
    this.#options = options;
    const drawing = html("div", { "aria-hidden": "true" });
    this.#plot = new Plot(drawing, () => this.#point(this.#current()));
    // As a slider over rounds, it has its values spoken as the arrow keys move.
    this.#area = html(
      "div",
      { class: "plot", role: "slider", tabindex: 0, "aria-label": options.title },
      drawing,
    );
    const caption = html("figcaption", {}, html("h3", {}, options.title), this.#where);
    this.element = html("figure", { class: "card chart" }, caption, this.#legend, this.#area);

    this.#plot.onhover = (x) => this.#choose(this.#buckets.find((each) => place(each, this.#steps) === x));
    this.#area.addEventListener("keydown", (event) => this.#press(event));
    this.#area.addEventListener("blur", () => this.#point());
    // A finger leaves at the end of each tap, whose reading must stay.
    this.#area.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType === "mouse") this.#point();
    });
  }

  close() {
    this.#plot.close();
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
    this.#buckets = group(series, steps, this.#options.stacked ? MOST_BARS : MOST_POINTS);
    this.#choose(this.#current());
    this.#plot.show((palette) => this.#figure(palette));
  }

  /** @param {import("./plot.js").Palette} palette */
  #figure(palette) {
    const { stacked, axis } = this.#options;
    const data = this.#series.flatMap((_, index) => {
      const points = this.#buckets.flatMap((bucket) => {
        const [value, width] = [bucket.values[index], bucket.last - bucket.first + 1];
        return value ? [{ ...value, x: place(bucket, this.#steps), width }] : [];
      });
      return points.length ? traces(points, palette(colour(index)), stacked) : [];
    });
    const plain = { fixedrange: true, zeroline: false, gridcolor: palette("line") };
    const cursor = { showspikes: true, spikemode: "across", spikedash: "solid", spikethickness: -1 };
    const layout = {
      margin: { t: 8, r: 14, b: 22, l: 52 },
      barmode: "stack",
      hovermode: "x",
      hoverdistance: -1,
      dragmode: false,
      xaxis: { ...plain, ...axisOf(this.#steps), ...cursor, spikecolor: palette("ink"), showgrid: false },
      yaxis: { ...plain, nticks: 6, automargin: true, exponentformat: "e", ticklabelstandoff: 4, ...axis },
    };
    return { data, layout };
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
    this.#point(this.#buckets[Math.max(0, Math.min(to, end))]);
  }

  /** @param {Bucket} [bucket] */
  #point(bucket) {
    this.#choose(bucket);
    this.#plot.point(bucket && place(bucket, this.#steps));
  }

  /** @param {Bucket} [bucket] */
  #choose(bucket) {
    this.#chosen = bucket?.first;
    const where = describe(bucket ? this.#steps.slice(bucket.first, bucket.last + 1) : []);
    const { format, estimate } = this.#options;
    const readings = this.#series.flatMap(({ name, points, errors }, index) => {
      const [version = -1, last] = [...points].at(-1) ?? [];
      const { mean, error } =
        (bucket ? bucket.values[index] : { mean: last, error: errors?.get(version) }) ?? {};
      const text = mean !== undefined && error && estimate ? estimate(mean, error) : format(mean);
      return points.size ? [{ name, index, text }] : [];
    });
    show(this.#where, where);
    show(
      this.#legend,
      ...readings.map(({ name, index, text }) =>
        html("li", { class: colour(index) }, html("span", {}, name), " ", html("b", {}, text)),
      ),
    );
    Object.assign(this.#area, {
      ariaValueMin: this.#steps[0]?.round,
      ariaValueMax: this.#steps.at(-1)?.round,
      ariaValueNow: this.#steps.at(bucket?.last ?? -1)?.round,
      ariaValueText: `${where}: ${readings.map(({ name, text }) => `${name} ${text}`).join(", ")}`,
    });
  }
}
