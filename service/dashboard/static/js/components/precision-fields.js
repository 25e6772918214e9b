// The fields that lower a run's precision.
import { h } from "../dom.js";
import { field, numberInput, select } from "./fields.js";
import { mistake } from "./form.js";

/** Those that need no dataset, as `[value, label]`. */
export const PRECISIONS = [
  ["exact", "Exact"],
  ["bfloat16", "bfloat16"],
  ["int8", "int8"],
  ["int8-weights", "int8 weights"],
  ["int4-weights", "int4 weights"],
];

/** Gives `{element, options(), plan()}`. */
export function precisionFields() {
  const precision = select({ name: "precision" }, [...PRECISIONS, ["auto", "Fastest within the budget"]]);
  const budget = numberInput({ name: "budget", placeholder: "None" });
  const onchange = () => (precision.disabled = plan.files.length > 0);
  const plan = h("input", { type: "file", name: "plan", accept: ".json", onchange });
  const element = h(
    "div.fields",
    field("Precision", precision, "A dataset calibrates int8."),
    field("Error budget, in percent", budget, "The mean relative error. It decides the verdict."),
    field("Or a saved plan", plan, "From an earlier run's report."),
  );

  function options() {
    const chosen = precision.disabled ? "exact" : precision.value;
    if (chosen === "auto" && !budget.value) {
      budget.focus();
      throw mistake("The search needs an error budget.", "Type 1 to allow a mean relative error of 1%.");
    }
    return {
      ...(chosen !== "exact" && { precision: chosen }),
      ...(budget.value && { max_error: Number((budget.value / 100).toPrecision(12)) }),
    };
  }

  return { element, options, plan: () => plan.files[0] };
}
