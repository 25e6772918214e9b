import { fill, h } from "../dom.js";
import { icon } from "./icon.js";

const CONFIRMATION_MS = 1500;

/** Code with a button that copies it. */
export function snippet(name, code) {
  const block = h("pre", code);
  const button = h(
    "button.quiet",
    { type: "button", "aria-label": `Copy ${name}`, onclick: copy },
    icon("copy"),
  );

  async function copy() {
    // Over plain HTTP a page has no clipboard, so the text is left selected for the user to copy.
    getSelection().selectAllChildren(block);
    if (!navigator.clipboard) return;
    await navigator.clipboard.writeText(code);
    fill(button, icon("check"), "Copied");
    setTimeout(() => fill(button, icon("copy")), CONFIRMATION_MS);
  }

  return h("div.snippet", { role: "group", "aria-label": name }, block, button);
}
