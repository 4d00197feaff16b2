/** Figures as text, in the reader's locale. */

/** @typedef {(value: number | null | undefined) => string} Format */

export const NONE = "–";

/**
 * @param {(value: number) => string} format
 * @returns {Format}
 */
const orNone = (format) => (value) => (typeof value === "number" ? format(value) : NONE);

/** @param {Intl.NumberFormatOptions} options */
const intl = (options) => new Intl.NumberFormat(undefined, options).format;

const plain = intl({ maximumSignificantDigits: 4 });
const scientific = intl({ maximumSignificantDigits: 3, notation: "scientific" });

export const count = orNone(intl({ maximumFractionDigits: 1 }));
export const percent = orNone(intl({ style: "percent", maximumFractionDigits: 1 }));
export const decimal = orNone((value) =>
  value && Math.abs(Math.log10(Math.abs(value)) - 1) > 5 ? scientific(value).toLowerCase() : plain(value),
);

/**
 * In the largest of these units that the value reaches.
 * @param {[unit: string, size: number][]} units
 */
function scaled(units) {
  const formats = units.map(([unit, size]) => ({
    size,
    format: intl({ style: "unit", unit, maximumSignificantDigits: 3 }),
  }));
  return orNone((value) => {
    const { size, format } = formats.reduce((best, next) => (value >= next.size ? next : best));
    return value ? format(value / size) : "0";
  });
}

export const bytes = scaled([
  ["kilobyte", 1e3],
  ["megabyte", 1e6],
  ["gigabyte", 1e9],
]);

export const seconds = scaled([
  ["millisecond", 1e-3],
  ["second", 1],
  ["minute", 60],
  ["hour", 3600],
]);

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {string | null | undefined} time RFC 3339 */
export function when(time) {
  if (!time) return NONE;
  const date = new Date(time);
  return (date.toDateString() === new Date().toDateString() ? clock : calendar).format(date);
}
