/** Draws a line chart as SVG. */

/**
 * @typedef {[x: number, y: number]} Point
 * @typedef {object} Series
 * @property {string} label
 * @property {Point[]} points
 * @property {Point[][]} [runs] Drawn faintly, behind the points' line.
 * @typedef {object} Axis
 * @property {string} label
 * @property {number[]} ticks The first and the last are its ends.
 * @property {boolean} [log]
 */

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [720, 400, 60, 700, 40, 350];
/** Okabe and Ito's, which people with colour blindness can tell apart. */
const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

/**
 * @param {Axis} axis
 * @param {number} from
 * @param {number} to
 */
function scale({ ticks, log }, from, to) {
  const warp = log ? Math.log : Number;
  const [low, high] = [warp(Math.min(...ticks)), warp(Math.max(...ticks))];
  return (/** @type {number} */ value) =>
    Math.round(10 * (from + ((warp(value) - low) / (high - low)) * (to - from))) / 10;
}

/**
 * @param {string | number} words
 * @param {number} x
 * @param {number} y
 * @param {string} [attributes]
 */
function text(words, x, y, attributes = "") {
  const safe = String(words).replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  return `<text x="${x}" y="${y}" ${attributes}>${safe}</text>`;
}

/**
 * `goal` draws a dashed line at that height. A series of few points gets a dot on each.
 * @param {{ title: string, x: Axis, y: Axis, series: Series[], goal?: number }} chart
 */
export function plot({ title, x, y, series, goal }) {
  const [across, up] = [scale(x, LEFT, RIGHT), scale(y, BOTTOM, TOP)];
  /** @type {(points: Point[], attributes: string) => string} */
  const line = (points, attributes) =>
    `<polyline points="${points.map(([a, b]) => `${across(a)},${up(b)}`).join(" ")}" ${attributes}/>`;
  const color = (/** @type {number} */ index) => COLORS[index % COLORS.length];
  const middle = 'text-anchor="middle"';
  const legend = RIGHT - 50 - 7 * Math.max(...series.map(({ label }) => label.length));
  const row = (/** @type {number} */ index) => BOTTOM - 20 * (series.length - index) + 2;

  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${HEIGHT}" width="${WIDTH}" role="img" font-family="sans-serif" font-size="13" fill="#222">`,
    `<rect width="${WIDTH}" height="${HEIGHT}" fill="#fff"/>`,
    `<clipPath id="area"><path d="M${LEFT - 4} ${TOP - 4}H${RIGHT + 4}V${BOTTOM}H${LEFT - 4}z"/></clipPath>`,
    text(title, LEFT, 24, 'font-size="15" font-weight="bold"'),
    ...x.ticks.map((tick) => `<path d="M${across(tick)} ${TOP}V${BOTTOM}" stroke="#e4e4e4"/>`),
    ...y.ticks.map((tick) => `<path d="M${LEFT} ${up(tick)}H${RIGHT}" stroke="#e4e4e4"/>`),
    ...x.ticks.map((tick) => text(tick, across(tick), BOTTOM + 18, middle)),
    ...y.ticks.map((tick) => text(tick, LEFT - 8, up(tick) + 4, 'text-anchor="end"')),
    text(x.label, (LEFT + RIGHT) / 2, HEIGHT - 12, middle),
    text(y.label, -(TOP + BOTTOM) / 2, 20, `${middle} transform="rotate(-90)"`),
    goal === undefined
      ? ""
      : `<path d="M${LEFT} ${up(goal)}H${RIGHT}" stroke="#222" stroke-dasharray="4 4"/>`,
    '<g clip-path="url(#area)" fill="none" stroke-linejoin="round">',
    ...series.flatMap(({ runs = [] }, i) =>
      runs.map((run) => line(run, `stroke="${color(i)}" opacity="0.3"`)),
    ),
    ...series.map(({ points }, i) => line(points, `stroke="${color(i)}" stroke-width="2"`)),
    ...series.flatMap(({ points }, i) =>
      points.length > 12
        ? []
        : points.map(([a, b]) => `<circle cx="${across(a)}" cy="${up(b)}" r="3.5" fill="${color(i)}"/>`),
    ),
    "</g>",
    `<path d="M${legend - 8} ${row(0) - 12}H${RIGHT - 4}V${BOTTOM - 4}H${legend - 8}z" fill="#fff" opacity="0.85"/>`,
    ...series.map(
      ({ label }, i) =>
        `<path d="M${legend} ${row(i)}h22" stroke="${color(i)}" stroke-width="3"/>${text(label, legend + 30, row(i) + 4)}`,
    ),
    "</svg>\n",
  ].join("\n");
}
