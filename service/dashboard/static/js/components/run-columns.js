// The columns that tables of runs share, and the ticking of two runs to compare.
import { h } from "../dom.js";
import * as format from "../format.js";
import { navigate } from "../router.js";
import { comparePage, runPage } from "../urls.js";
import { runBadge } from "./outcome.js";

export const runLink = (run, label = run.name) =>
  h("a.name", { href: runPage(run.id), "data-key": run.id }, label);
export const timestamp = (moment, style) =>
  h("time.nowrap", { datetime: moment }, format.date(moment, style));

export const COLUMNS = {
  verdict: { title: "Verdict", cell: runBadge },
  error: { title: "Worst error", kind: "number", cell: (run) => format.number(run.max_abs_error) },
  speedup: { title: "Speed-up", kind: "number", cell: (run) => format.ratio(run.speedup) },
  latency: {
    title: "Compiled",
    kind: "number optional",
    cell: (run) => format.milliseconds(run.compiled_ms),
  },
  setup: {
    title: "Setup",
    kind: "muted nowrap optional",
    cell: (run) => `${format.pipeline(run.pipeline)}, ${format.plural(run.threads, "thread")}`,
  },
};

/** A column of tick boxes, and the button that opens the two ticked runs side by side, the older first. */
export function comparePicker() {
  const ticked = new Map();
  const button = h("button", { type: "button", onclick: compare });

  function compare() {
    const [a, b] = [...ticked.values()].sort((x, y) => new Date(x.created_at) - new Date(y.created_at));
    navigate(comparePage(a?.id, b?.id));
  }

  function describe() {
    button.textContent = ticked.size ? `Compare (${ticked.size} of 2)` : "Compare";
    button.disabled = ticked.size > 2;
    button.classList.toggle("primary", ticked.size === 2);
  }

  function tickBox(run) {
    const onchange = (event) => {
      if (event.target.checked) ticked.set(run.id, run);
      else ticked.delete(run.id);
      describe();
    };
    const label = `Select ${run.name} of ${format.date(run.created_at, { precise: true })}`;
    return h("input", {
      type: "checkbox",
      "aria-label": label,
      "data-key": run.id,
      checked: ticked.has(run.id),
      onchange,
    });
  }

  describe();
  return { button, column: { title: h("span.unseen", "Select"), kind: "tight optional", cell: tickBox } };
}
