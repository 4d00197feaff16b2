/** Draws with Plotly, in the page's colours. Plotly reads markup in labels, so it is given no user's text. */

/**
 * @typedef {object} Plotly What the dashboard calls of it.
 * @property {(element: Element, data: object[], layout: object, config: object) => Promise<Graph>} react
 * @property {(element: Element) => void} purge
 * @property {{ hover(element: Element, at: { xval: number } | PointerEvent): void, unhover(element: Element): void }} Fx
 */
/** @typedef {{ on(event: string, listener: (event: { points: { x: number }[] }) => void): void }} Graph */
/** @typedef {(name: string) => string} Palette The present value of one of page.css's colours. */
/** @typedef {{ data: object[], layout: object, config?: object }} Figure */

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };
const RETRY = 2000;
const dark = matchMedia("(prefers-color-scheme: dark)");

/** @type {Promise<Plotly> | undefined} */
let library;

/**
 * It is large, so it is fetched only once there is something to draw.
 * @returns {Promise<Plotly>}
 */
async function load() {
  // A browser remembers that an import has failed, so each try has an address of its own.
  for (let tries = 0; !("Plotly" in window); tries++) {
    if (tries) await new Promise((resolve) => setTimeout(resolve, RETRY));
    await import(`./plotly.js${tries ? `?try=${tries}` : ""}`).catch(() => undefined);
  }
  return /** @type {Plotly} */ (window.Plotly);
}

/** @type {Palette} */
function palette(name) {
  // A variable's own value still has both schemes' colours in it.
  const probe = document.head.appendChild(document.createElement("meta"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

/** A drawing that follows its element's size and the colour scheme, and is made only while it is in view. */
export class Plot {
  #element;
  #observers;
  #closed = new AbortController();
  /** @type {((palette: Palette) => Figure) | undefined} */
  #figure;
  /** @type {Plotly | undefined} */
  #plotly;
  #drawn = "";
  #isInView = false;
  #isBusy = false;
  #ondraw;
  /** @type {((x: number) => void) | undefined} Hears the point that is nearest to the pointer. */
  onhover;

  /**
   * @param {HTMLElement} element
   * @param {() => void} [ondraw]
   */
  constructor(element, ondraw) {
    this.#element = element;
    this.#ondraw = ondraw;
    const draw = () => void this.#draw();
    const onSight = (/** @type {IntersectionObserverEntry[]} */ entries) => {
      this.#isInView = entries.at(-1)?.isIntersecting ?? false;
      draw();
    };
    this.#observers = [new ResizeObserver(draw), new IntersectionObserver(onSight, { rootMargin: "200%" })];
    for (const observer of this.#observers) observer.observe(element);
    const { signal } = this.#closed;
    dark.addEventListener("change", draw, { signal });
    // Plotly follows only a mouse.
    const onTouch = (/** @type {PointerEvent} */ event) => {
      if (event.pointerType !== "mouse" && this.onhover) this.#plotly?.Fx.hover(element, event);
    };
    element.addEventListener("pointerdown", onTouch, { signal });
    element.addEventListener("pointermove", onTouch, { signal });
  }

  /** @param {(palette: Palette) => Figure} figure */
  show(figure) {
    this.#figure = figure;
    void this.#draw();
  }

  /** @param {number} [xval] Where to put the cursor. Without it, there is none. */
  point(xval) {
    if (xval === undefined) this.#plotly?.Fx.unhover(this.#element);
    else this.#plotly?.Fx.hover(this.#element, { xval });
  }

  close() {
    this.#closed.abort();
    for (const observer of this.#observers) observer.disconnect();
    this.#plotly?.purge(this.#element);
    this.#figure = this.#plotly = undefined;
  }

  async #draw() {
    if (this.#isBusy || !this.#isInView) return;
    this.#isBusy = true;
    const plotly = await (library ??= load());
    this.#isBusy = false;
    const { clientWidth: width, clientHeight: height } = this.#element;
    if (!this.#figure || !width) return;
    const { data, layout, config } = this.#figure(palette);
    const clear = "rgba(0,0,0,0)";
    const font = { family: "system-ui, sans-serif", size: 11.5, color: palette("faint") };
    const whole = {
      width,
      height,
      font,
      paper_bgcolor: clear,
      plot_bgcolor: clear,
      showlegend: false,
      ...layout,
    };
    // Most polls bring no news.
    const wanted = JSON.stringify([data, whole]);
    if (wanted === this.#drawn) return;
    this.#drawn = wanted;
    const graph = await plotly.react(this.#element, data, whole, { ...CONFIG, ...config });
    if (!this.#figure) return;
    if (!this.#plotly) graph.on("plotly_hover", ({ points: [point] }) => point && this.onhover?.(point.x));
    this.#plotly = plotly;
    this.#ondraw?.();
  }
}
