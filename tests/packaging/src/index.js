/** The app that Vite and webpack bundle. It trains in the page, or in a worker of its own. */

import { connect } from "@covey/sdk";

import { parameter, show, trainRound } from "./round.js";

if (parameter("in") === "worker") {
  const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => show(data);
  worker.postMessage(parameter("server"));
} else {
  trainRound(connect, parameter("server")).then(show);
}
