import { h } from "../dom.js";
import { banner } from "./blocks.js";

// The server's hints are written for programs. These say the same in the words of the pages.
const PAGE_HINTS = {
  not_found: "It may have been deleted, or the address may be mistyped.",
  missing_inputs: "Give it a file of inputs, or the shapes of random ones.",
  invalid_options: "Correct it in the form, and try again.",
  elided_constants: "Choose a stage under “Stop at”, then “Edit and resume”: that text has whole constants.",
  parity_failed: "The run's Diagnosis tab finds the cause.",
  unauthorized: "Reload the page, and sign in again.",
};
const FOR_PROGRAMS = /\b(GET|POST|PUT|DELETE)\b|\bcurl\b|\/docs\b|\boption `|` part\b/;

/** An API error, or a failed run's: what happened, what to do, and where. */
export function problem(title, { error, message, hint, code, stage }, action) {
  const advice = PAGE_HINTS[code] ?? (!FOR_PROGRAMS.test(hint) && hint);
  return banner(
    { tone: "fail", symbol: "warning", title, role: "alert", action },
    h("p.lines", error ?? message),
    advice && h("p.lines", h("strong", "What to do: "), advice),
    code && h("p.muted.small", `Stage: ${stage} · code: ${code}`),
  );
}
