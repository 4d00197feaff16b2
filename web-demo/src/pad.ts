/** The drawing pad, for a pointer or the keyboard. */

import { context, element, make } from "./dom.js";
import { SIDE, picture, shift, type Digit } from "./mnist.js";

type Point = [x: number, y: number];

const SIZE = 280;
const STROKE = 22;
const KEY_STEP = 20;
/** MNIST's digits were scaled to fit a box of this side, and then centred on their mass. */
const BOX = 20;
const ARROWS: Record<string, Point> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

export class Pad {
  readonly #canvas = element<HTMLCanvasElement>("pad");
  readonly #ink = context(this.#canvas);
  readonly #changed: () => void;
  #at: Point = [SIZE / 2, 3 * KEY_STEP];
  #down = false;
  /** Whether the next stroke starts a new drawing. */
  #finished = false;

  constructor(changed: () => void, example: (label?: number) => Digit) {
    this.#changed = changed;
    Object.assign(this.#ink, { strokeStyle: "white", lineWidth: STROKE, lineCap: "round" });
    const canvas = this.#canvas;
    const pointAt = ({ offsetX, offsetY }: PointerEvent): Point => [
      (offsetX * SIZE) / canvas.clientWidth,
      (offsetY * SIZE) / canvas.clientHeight,
    ];
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#move(pointAt(event), false);
      this.#move(this.#at, true);
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#move(pointAt(event), true);
    };
    canvas.onlostpointercapture = canvas.onblur = () => this.#move(this.#at, false);
    canvas.onkeydown = (event) => {
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      const arrow = ARROWS[event.key];
      const step = (axis: 0 | 1) =>
        Math.min(SIZE, Math.max(0, this.#at[axis] + (arrow?.[axis] ?? 0) * KEY_STEP));
      if (arrow) this.#move([step(0), step(1)], this.#down);
      else if (event.key === " ") this.#move(this.#at, !this.#down);
      else if (/^\d$/.test(event.key)) this.#show(example(Number(event.key)));
      else return;
      event.preventDefault();
    };
    element("clear").onclick = () => this.#show();
    element("example").onclick = () => this.#show(example());
    this.#move(this.#at, false);
    this.#show(example(2));
  }

  /** Leaves the drawing in view until the next stroke. */
  finish(): void {
    this.#finished = true;
  }

  /** The drawing as MNIST would have it, or nothing for an empty pad. */
  read(): Float32Array | undefined {
    let [left, top, right, bottom] = [SIZE, SIZE, -1, -1];
    inkOf(this.#canvas).forEach((ink, i) => {
      if (ink < 0.2) return;
      const [x, y] = [i % SIZE, Math.floor(i / SIZE)];
      [left, top, right, bottom] = [Math.min(left, x), Math.min(top, y), Math.max(right, x), y];
    });
    if (right < 0) return undefined;

    const small = make("canvas", { width: SIDE, height: SIDE });
    const scaled = Object.assign(context(small), { imageSmoothingQuality: "high" });
    const scale = BOX / (1 + Math.max(right - left, bottom - top));
    scaled.setTransform(scale, 0, 0, scale, SIDE / 2, SIDE / 2);
    scaled.drawImage(this.#canvas, -(left + right) / 2, -(top + bottom) / 2);

    const pixels = inkOf(small);
    const moment = (place: (i: number) => number) => pixels.reduce((sum, ink, i) => sum + ink * place(i), 0);
    const offCentre = (place: (i: number) => number) =>
      Math.round(SIDE / 2 - moment(place) / moment(() => 1));
    return shift(
      pixels,
      offCentre((i) => i % SIDE),
      offCentre((i) => Math.floor(i / SIDE)),
    );
  }

  #show(digit?: Digit): void {
    this.#ink.clearRect(0, 0, SIZE, SIZE);
    if (digit) this.#ink.drawImage(picture([digit], ""), 0, 0, SIZE, SIZE);
    this.#finished = digit !== undefined;
    this.#changed();
  }

  #move(to: Point, down: boolean): void {
    if (down) {
      if (this.#finished) this.#show();
      this.#ink.beginPath();
      this.#ink.moveTo(...this.#at);
      // A line of no length would leave no dot.
      this.#ink.lineTo(to[0] + 0.01, to[1]);
      this.#ink.stroke();
      this.#changed();
    }
    [this.#at, this.#down] = [to, down];
    const pen = element("pen");
    pen.classList.toggle("down", down);
    Object.assign(pen.style, { left: `${(100 * to[0]) / SIZE}%`, top: `${(100 * to[1]) / SIZE}%` });
  }
}

/** Strokes are white on nothing, and examples white on black. */
function inkOf(canvas: HTMLCanvasElement): Float32Array {
  const { data } = context(canvas).getImageData(0, 0, canvas.width, canvas.height);
  return new Float32Array(data.length / 4).map(
    (_, i) => ((data[4 * i] ?? 0) * (data[4 * i + 3] ?? 0)) / 255 ** 2,
  );
}
