/** A stretch of network on loopback, which a test can delay, cut or listen to. */

import { once } from "node:events";
import { connect, createServer } from "node:net";

/**
 * Passes TCP on to a port, `delay` milliseconds late in each direction. `onReply` sees what comes back.
 * Between `cut` and `mend` nothing passes and nothing is refused, as when packets are dropped.
 */
export async function startLink(scope, port, { delay = 0, onReply } = {}) {
  const sockets = new Set();
  let held;
  const pass = (action) => (held ? held.push(action) : delay ? setTimeout(action, delay) : action());
  const carry = (from, to) => {
    sockets.add(from.setNoDelay());
    from.on("data", (bytes) => pass(() => to.write(bytes)));
    from.on("error", () => undefined).on("close", () => (sockets.delete(from), pass(() => to.end())));
  };
  const server = createServer((near) => {
    const far = connect(port, "127.0.0.1");
    if (onReply) far.on("data", onReply);
    carry(near, far);
    carry(far, near);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  scope.after(() => (sockets.forEach((socket) => socket.destroy()), server.close()));
  return {
    port: server.address().port,
    url: `http://127.0.0.1:${server.address().port}`,
    cut: () => void (held ??= []),
    mend() {
      const actions = held;
      held = undefined;
      actions.forEach(pass);
    },
  };
}
