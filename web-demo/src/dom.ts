/** Finds and makes elements, downloads and waits. Text only ever goes in as text. */

export function element<T extends HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

export function make<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  properties: Partial<HTMLElementTagNameMap[K]> = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[K] {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function say(id: string, text: string): void {
  element(id).textContent = text;
}

export function describe(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function context(canvas: HTMLCanvasElement): CanvasRenderingContext2D {
  return canvas.getContext("2d", { willReadFrequently: true }) as CanvasRenderingContext2D;
}

/** Sizes the canvas, and gives each pixel its red, green and blue. */
export function paint(
  canvas: HTMLCanvasElement,
  [width, height]: [number, number],
  colour: (x: number, y: number) => number[],
): HTMLCanvasElement {
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let i = 0; i < width * height; i++) image.data.set(colour(i % width, Math.floor(i / width)), 4 * i);
  context(Object.assign(canvas, { width, height })).putImageData(image, 0, 0);
  return canvas;
}

export async function download(path: string): Promise<Response> {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`${path} gave HTTP status ${response.status}`);
  return response;
}

/** The demo's aggregator. */
export async function findServer(): Promise<string> {
  return ((await (await download("config.json")).json()) as { server: string }).server;
}

/** Waits so many milliseconds, or until `signal` fires. */
export function rest(milliseconds: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    if (signal.aborted) return resolve();
    signal.onabort = () => resolve();
    setTimeout(resolve, milliseconds);
  });
}
