import { request } from "../api.js";
import { h } from "../dom.js";
import { navigate, refresh } from "../router.js";
import { problem } from "./problem.js";

/** Shows a modal dialog, and resolves to the value of the button that closed it ("" for Escape). */
function show(name, content, buttons) {
  const dialog = h("dialog", { "aria-label": name }, h("div.stack", content, h("div.row", buttons)));
  for (const button of buttons) button.addEventListener("click", () => dialog.close(button.value));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue);
    });
  });
}

/** Runs `action` unless `control` is still busy with the last one. `disabled` would take the focus away. */
export async function exclusively(control, action) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  try {
    await action();
  } finally {
    control.ariaDisabled = null;
  }
}

/** A click listener that runs `action` once at a time, and shows its failure under `title`. */
export const attempt = (title, action) => async (event) => {
  event.preventDefault();
  try {
    await exclusively(event.currentTarget, action);
  } catch (error) {
    if (error.status === 401) refresh();
    else if (error.name !== "AbortError") await show(title, problem(title, error), [h("button", "Close")]);
  }
};

/** Deletes `resource` once the user confirms it, and goes to the address that `next` gives. */
export function deleteButton({ noun, consequence, resource, next, signal }) {
  const question = `Delete this ${noun}?`;
  const onclick = attempt(`The ${noun} could not be deleted`, async () => {
    const buttons = [h("button", "Keep it"), h("button.danger", { value: "yes" }, "Delete")];
    if (!(await show(question, [h("h2", question), h("p", consequence)], buttons))) return;
    await request(resource, { method: "DELETE" }).catch((error) => {
      if (error.status !== 404) throw error;
    });
    const address = next();
    if (!signal.aborted) await navigate(address, { replace: true });
  });
  return h("button.danger", { onclick }, "Delete");
}
