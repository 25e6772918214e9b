import { h } from "../dom.js";
import { banner } from "./blocks.js";

/** An API error, or a failed run's: what happened, what to do, and where. */
export function problem(title, { error, message, hint, code, stage }, action) {
  return banner(
    { tone: "fail", symbol: "warning", title, role: "alert", action },
    h("p.lines", error ?? message),
    hint && h("p.lines", h("strong", "What to do: "), hint),
    code && h("p.muted.small", `Stage: ${stage} · code: ${code}`),
  );
}
