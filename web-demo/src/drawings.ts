/** The visitor's own drawings: the buttons that label one, and the thumbnails that take one back. */

import { element, make, say } from "./dom.js";
import { picture, type Digit } from "./mnist.js";
import type { Pad } from "./pad.js";

/** Gives the list that holds the drawings. */
export function collectDrawings(pad: Pad): Digit[] {
  const drawings: Digit[] = [];
  const thumbnails = element("drawings");
  const undo = element<HTMLButtonElement>("undo");

  function report(change: string): void {
    undo.disabled = drawings.length === 0;
    say("added", `${change} Your training data has ${drawings.length} of your own.`);
  }

  function add(label: number): void {
    const pixels = pad.read();
    if (!pixels) return say("added", "Draw a digit first.");
    const drawing = { pixels, label };
    const title = `Remove the drawing labelled ${label}`;
    const onclick = () => {
      drawings.splice(drawings.indexOf(drawing), 1);
      thumbnail.remove();
      report(`Removed the ${label} from the rounds to come.`);
    };
    const thumbnail = make("button", { type: "button", title, ariaLabel: title, onclick });
    thumbnail.append(picture([drawing], title), make("b", {}, String(label)));
    thumbnails.prepend(thumbnail);
    drawings.push(drawing);
    pad.finish();
    report(`Added as ${label}.`);
  }

  undo.onclick = () => thumbnails.querySelector("button")?.click();
  for (let label = 0; label < 10; label++) {
    const properties = { type: "button", ariaLabel: `Add as ${label}`, onclick: () => add(label) } as const;
    element("labels").append(make("button", properties, String(label)));
  }
  return drawings;
}
