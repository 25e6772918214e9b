// Keeps a view up to date, through cuts in the network.
import { json } from "./api.js";
import { later, refresh } from "./router.js";

const RETRY_MS = 1000;
const PATIENCE_MS = 20_000;

const notice = document.getElementById("offline");

/** Whether the same request may work later. */
export const isPassing = ({ status }) => status === 0 || status === 429 || status >= 500;

/**
 * Reads `resource` every `ms`, and calls `show` whenever it is not as it was (at first, `known`).
 * It ends when `show` returns true or `signal` aborts. A refusal, such as 401 or 404, loads the whole view again.
 */
export function watch(resource, { known, ms, firstMs = ms, signal }, show) {
  let shown = JSON.stringify(known);

  async function read() {
    if (document.hidden) return later(read, ms, signal);
    let found;
    try {
      found = await json(resource, { signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]) });
    } catch (error) {
      if (signal.aborted) return;
      if (!isPassing(error)) return refresh();
      notice.hidden = false;
      return later(read, Math.max(ms, RETRY_MS), signal);
    }
    if (signal.aborted) return;
    notice.hidden = true;
    const changed = shown !== JSON.stringify(found);
    shown = JSON.stringify(found);
    if (!changed || show(found) !== true) later(read, ms, signal);
  }

  signal.addEventListener("abort", () => (notice.hidden = true));
  later(read, firstMs, signal);
}
