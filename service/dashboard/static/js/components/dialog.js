import { h } from "../dom.js";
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

export async function confirm(question, consequence, verb) {
  const buttons = [h("button", "Keep it"), h("button.danger", { value: "yes" }, verb)];
  return (await show(question, [h("h2", question), h("p", consequence)], buttons)) === "yes";
}

/** An event listener that runs `action`, and shows its failure under `title`. */
export const attempt = (title, action) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") await show(title, problem(title, error), [h("button", "Close")]);
  }
};
