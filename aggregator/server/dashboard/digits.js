/** A statistic as text, with the digits that its error leaves it. The command line has the same rule. */

/** An answer that is known to so many digits is shown without its error. */
export const DIGITS = 6;
/** As many as any float holds. */
export const ALL_DIGITS = 15;

/**
 * The power of ten of the first digit.
 * @param {number} value
 */
const magnitude = (value) => (value ? Math.floor(Math.log10(Math.abs(value))) : 0);

/**
 * Rounded to a multiple of ten to the power `place`.
 * @param {number} value
 * @param {number} place
 */
function rounded(value, place) {
  if (magnitude(value) < place) value = Math.round(value / 10 ** place) * 10 ** place;
  if (!value) return "0";
  const first = magnitude(value);
  return value
    .toLocaleString(undefined, {
      maximumSignificantDigits: Math.max(1, Math.min(first - place + 1, ALL_DIGITS)),
      roundingMode: "halfEven",
      notation: first < -4 || first >= ALL_DIGITS ? "scientific" : "standard",
    })
    .toLowerCase();
}

/**
 * To at `most` so many digits, or all those before the point.
 * @param {number} value
 * @param {number} [error]
 */
export function answer(value, error, most = DIGITS) {
  const first = magnitude(value);
  /** @param {number} digits */
  const place = (digits) => Math.min(first + 1 - digits, first < ALL_DIGITS ? 0 : Infinity);
  if (!error) return rounded(value, place(most));
  const known = Math.ceil(Math.log10(2 * error));
  if (known <= place(DIGITS)) return rounded(value, Math.max(known, place(most)));
  return `${rounded(value, magnitude(error))} ± ${rounded(error, magnitude(error))}`;
}
