/** Builds elements. A string only ever becomes a text node or an attribute's value, never markup. */

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | undefined>} Attributes */
/**
 * One of the page's screens. `load` asks the server, and gives back what draws the answer.
 * @typedef {{ id: string, title: string, load: () => Promise<() => void> }} View
 */

const LATEST_ROWS = 10;

/** @param {Child[]} children */
const nodes = (children) => children.flatMap((child) => (child ? [child] : []));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Makes `parent` show these children, and keeps the nodes that it can, so that a refresh does not take
 * away the focus, a selection or a scroll position.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function show(parent, ...children) {
  const wanted = nodes(children).map((child) => (typeof child === "string" ? new Text(child) : child));
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  for (const [i, next] of wanted.entries()) {
    const old = parent.childNodes[i];
    if (!old) parent.append(next);
    else if (old.isEqualNode(next)) continue;
    else if (old instanceof Element && next instanceof Element && old.tagName === next.tagName) {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) old.setAttribute(name, value);
      show(old, ...next.childNodes);
    } else old.replaceWith(next);
  }
}

/**
 * @template Row
 * @typedef {{ title: string, cell: (row: Row) => Child, kind?: "number" | "prose" }} Column
 */

/**
 * The first column names each row. A table that is too wide scrolls, by keyboard too.
 * @template Row
 * @param {string} label
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 */
export function table(label, columns, rows) {
  const titles = columns.map(({ title, kind }) => html("th", { scope: "col", class: kind }, title));
  /** @param {Row} row */
  const cells = (row) =>
    columns.map(({ cell, kind }, i) =>
      html(i ? "td" : "th", { scope: i ? undefined : "row", class: kind }, cell(row)),
    );
  return html(
    "div",
    { class: "scrolls", role: "group", "aria-label": label, tabindex: 0 },
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, ...titles)),
      html("tbody", {}, ...rows.map((row) => html("tr", {}, ...cells(row)))),
    ),
  );
}

/**
 * A heading and a table of the last rows, newest first; nothing if there are none.
 * @template Row
 * @param {string} title
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 */
export function latest(title, columns, rows) {
  return rows.length
    ? [html("h2", {}, title), table(title, columns, rows.slice(-LATEST_ROWS).reverse())]
    : [];
}

/**
 * Figures, each with its name above and a note below.
 * @param {([name: string, value: Child, note?: Child] | false | undefined)[]} entries
 */
export function figures(entries) {
  const items = entries.map(
    (entry) =>
      entry &&
      html(
        "div",
        {},
        html("dt", {}, entry[0]),
        html("dd", {}, entry[1]),
        entry[2] && html("dd", { class: "note" }, entry[2]),
      ),
  );
  return html("dl", { class: "figures" }, ...items);
}

/**
 * Nothing unless both are known.
 * @param {string} label
 * @param {number | null | undefined} value
 * @param {number | null | undefined} max
 */
export const progress = (label, value, max) =>
  typeof value === "number" &&
  typeof max === "number" &&
  html("progress", { value, max, "aria-label": label });

/** @param {string} state */
export function badge(state) {
  return html("span", { class: "badge", "data-state": state }, state);
}
