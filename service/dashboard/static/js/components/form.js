// A form that is sent once at a time, and that shows every error beside its button.
import { ApiError } from "../api.js";
import { fill, h } from "../dom.js";
import { exclusively } from "./dialog.js";
import { problem } from "./problem.js";

/** An error in what was typed or chosen, in the shape of the API's. */
export const mistake = (error, hint) => new ApiError(422, { error, hint });

/**
 * `send({signal, onProgress})` does the work; what it throws is shown under the title `failure`.
 * `button` submits, and `beside` stands next to it.
 */
export function form({ button, beside, pending, failure, send, signal }, ...fields) {
  const feedback = h("div.feedback");
  // The browser's own validation says nothing about a field that is folded away.
  const element = h(
    "form.card.stack",
    { novalidate: true, onsubmit },
    fields,
    feedback,
    h("div.row", button, beside),
  );

  function onsubmit(event) {
    event.preventDefault();
    exclusively(button, async () => {
      const bar = h("progress", { "aria-label": "Progress" });
      fill(feedback, h("p.muted.small", { role: "status" }, pending), bar);
      const onProgress = (share) => (share < 1 ? (bar.value = share) : bar.removeAttribute("value"));
      try {
        checkFields(element);
        await send({ signal, onProgress });
        fill(feedback);
      } catch (error) {
        if (!signal.aborted) fill(feedback, problem(failure, error)).scrollIntoView({ block: "nearest" });
      }
    });
  }

  return element;
}

/** Throws for the first field that holds what it may not, after showing that field. */
export function checkFields(element) {
  const invalid = element.querySelector(":is(input, select, textarea):invalid");
  if (!invalid) return;
  invalid.closest("details")?.setAttribute("open", "");
  invalid.focus();
  throw mistake(`${invalid.labels[0].textContent}: ${invalid.validationMessage}`);
}

export function parseJson(text, subject, hint) {
  try {
    return JSON.parse(text);
  } catch ({ message }) {
    throw mistake(`${subject} are not valid JSON: ${message}.`, hint);
  }
}

/** `input_specs`, from shapes such as `[1, 3], [4]` or from the option as the API takes it. */
export function parseShapes(text) {
  if (!text.trim()) return undefined;
  const entries = parseJson(`[${text}]`, "The shapes", "Write a shape for each input, such as [1, 3], [4].");
  const isWholeList = entries.length === 1 && typeof entries[0]?.[0] === "object";
  return (isWholeList ? entries[0] : entries).map((entry) =>
    Array.isArray(entry) ? { shape: entry } : entry,
  );
}
