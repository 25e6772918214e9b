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

/** Gives `{element, options()}`. A file in the box `plan` takes the place of the precision. */
export function precisionFields(zones) {
  const precision = select({ name: "precision" }, [...PRECISIONS, ["auto", "Fastest within the budget"]]);
  const budget = numberInput({ name: "budget", placeholder: "None" });
  zones.element.addEventListener("input", () => (precision.disabled = Boolean(zones.plan.file)));
  const element = h(
    "div.columns.narrow",
    field("Precision", precision, "A dataset calibrates int8."),
    field("Error budget, in percent", budget, "The mean relative error. It decides the verdict."),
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

  return { element, options };
}
