// The columns that tables of runs share.
import { h } from "../dom.js";
import * as format from "../format.js";
import { runPage } from "../urls.js";
import { runBadge } from "./outcome.js";
import { timed } from "./timing.js";

export const runLink = (run, label = run.name) =>
  h("a.name", { href: runPage(run.id), "data-key": run.id }, label);
export const timestamp = (moment, style) =>
  h("time.nowrap", { datetime: moment }, format.date(moment, style));

export const COLUMNS = {
  verdict: { title: "Verdict", cell: runBadge },
  error: { title: "Worst error", kind: "number", cell: (run) => format.number(run.max_abs_error) },
  precision: {
    title: "Precision",
    kind: "nowrap optional",
    cell: (run) => [
      h("span", { class: run.precision === "exact" && "muted" }, run.precision),
      run.relative_error !== null && h("span.muted.small", ` ${format.share(run.relative_error)} off`),
    ],
  },
  speedup: { title: "Speed-up", kind: "number", cell: (run) => timed(run, format.ratio(run.speedup)) },
  latency: {
    title: "Compiled",
    kind: "number optional",
    cell: (run) => h("span", { class: run.overlapped && "muted" }, format.milliseconds(run.compiled_ms)),
  },
  setup: {
    title: "Setup",
    kind: "muted nowrap optional",
    cell: (run) => `${format.pipeline(run.pipeline)}, ${format.plural(run.threads, "thread")}`,
  },
};
