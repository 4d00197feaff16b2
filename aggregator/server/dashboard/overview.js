/** The first view: every task, and every node. */

import { call } from "./api.js";
import { badge, byId, html, show, table } from "./dom.js";
import { NONE, count, decimal, percent, when } from "./format.js";

/** @import { NodeStatus, Summary } from "./openapi.js" */

/** @param {string} task */
const link = (task) => html("a", { href: `#${new URLSearchParams({ task })}` }, task);

/** @type {import("./dom.js").Column<Summary>[]} */
const TASKS = [
  { title: "Task", cell: ({ name }) => link(name) },
  { title: "State", cell: ({ state }) => badge(state) },
  {
    title: "Round",
    kind: "number",
    cell: ({ round, rounds, reports }) =>
      reports === undefined
        ? count(round) + (rounds ? ` of ${count(rounds)}` : "")
        : `${count(reports)} reports`,
  },
  { title: "Loss", kind: "number", cell: ({ last }) => decimal(last?.loss) },
  { title: "Accuracy", kind: "number", cell: ({ last }) => percent(last?.accuracy) },
  { title: "Test accuracy", kind: "number", cell: ({ test_accuracy }) => percent(test_accuracy) },
  {
    title: "Version",
    kind: "number",
    cell: ({ version, reports }) => (reports === undefined ? count(version) : NONE),
  },
  { title: "Published", kind: "number", cell: ({ published }) => count(published) },
  { title: "Last commit", kind: "number", cell: ({ last }) => when(last?.time) },
];

/** @type {import("./dom.js").Column<NodeStatus>[]} */
const NODES = [
  { title: "Node", cell: ({ id }) => id.slice(0, 8) },
  { title: "State", cell: ({ state }) => badge(state) },
  { title: "Address", cell: ({ url }) => url },
  { title: "Release", cell: ({ release }) => release },
  { title: "Started", cell: ({ started }) => when(started) },
  { title: "Cohorts", kind: "number", cell: ({ cohorts }) => count(cohorts) },
  { title: "Clients", kind: "number", cell: ({ clients }) => count(clients) },
  { title: "Hosts", kind: "prose", cell: ({ tasks }) => tasks.join(", ") || NONE },
];

/** @type {import("./dom.js").View} */
export const overview = {
  id: "overview",
  title: "Tasks",
  async load() {
    const [{ tasks }, { nodes }] = await Promise.all([call("GET", "tasks"), call("GET", "nodes")]);
    return () => {
      const advice = html("p", {}, "No task yet. Add one with ", html("code", {}, "covey task create"), ".");
      show(byId("tasks"), tasks.length ? table("Tasks", TASKS, tasks) : advice);
      show(byId("nodes"), table("Nodes", NODES, nodes));
    };
  },
};
