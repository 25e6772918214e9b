// The mark on a time that was measured while other work had the cores.
import { h } from "../dom.js";
import { badge } from "./outcome.js";

export const OVERLAP =
  "Other work had the cores during this timing, so it is unreliable and left out of trends.";

/** `figure` as it is, or greyed and marked if `timing.overlapped`. */
export const timed = (timing, figure) =>
  timing?.overlapped
    ? h(
        "span.overlapped",
        { title: OVERLAP },
        h("span.muted", figure),
        badge({ label: "Overlapped", tone: "unsure", symbol: "warning" }),
      )
    : figure;
