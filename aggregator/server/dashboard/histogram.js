/** A small histogram for a table's cell. */

import { html } from "./dom.js";
import { count } from "./format.js";
import { Plot } from "./plot.js";

/** More bins are drawn together. */
const MOST_BARS = 200;

/** Its drawing is in a shadow tree, where a refresh of the table leaves it alone. */
class Histogram extends HTMLElement {
  static observedAttributes = ["heights"];
  #area = this.attachShadow({ mode: "open" }).appendChild(html("div"));
  /** @type {Plot | undefined} */
  #plot;

  connectedCallback() {
    this.#area.style.height = "100%";
    this.#plot = new Plot(this.#area);
    this.attributeChangedCallback();
  }

  disconnectedCallback() {
    this.#plot?.close();
  }

  attributeChangedCallback() {
    const y = this.getAttribute("heights")?.split(",").map(Number);
    this.#plot?.show((palette) => ({
      data: [{ type: "bar", y, marker: { color: palette("series-0") } }],
      layout: {
        margin: { t: 0, r: 0, b: 0, l: 0 },
        bargap: 0.1,
        xaxis: { visible: false },
        yaxis: { visible: false, rangemode: "nonnegative" },
      },
      config: { staticPlot: true },
    }));
  }
}
customElements.define("covey-histogram", Histogram);

/** @param {number[]} bins Noise can make one negative. */
export function histogram(bins) {
  const size = Math.ceil(bins.length / MOST_BARS);
  const heights = Array.from({ length: Math.ceil(bins.length / size) }, (_, i) =>
    Math.max(
      0,
      bins.slice(i * size, (i + 1) * size).reduce((sum, each) => sum + each),
    ),
  );
  const element = new Histogram();
  element.setAttribute("heights", String(heights));
  return Object.assign(element, {
    role: "img",
    ariaLabel: `A histogram whose highest bar is ${count(Math.max(...heights))}`,
  });
}
