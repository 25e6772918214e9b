import { fill, h } from "../dom.js";
import { bytes } from "../format.js";
import { icon } from "./icon.js";

export function field(label, control, help) {
  control.id = `field-${control.name}`;
  if (help) control.setAttribute("aria-describedby", `${control.id}-help`);
  return h(
    "div.field",
    h("label", { for: control.id }, label),
    control,
    help && h("p.muted.small", { id: `${control.id}-help` }, help),
  );
}

/** `options` are `[value, label]` pairs. */
export const select = (attributes, options, chosen) =>
  h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

/** A file input stretched invisibly over its box, so the browser itself handles drops, clicks and keys. */
export function dropzone({ name, label, help, required }) {
  const input = h("input", { type: "file", name, required, "aria-label": label, onchange: describe });
  const zone = h("div.dropzone", input, h("div.dropzone-text"));
  const clear = () => {
    input.value = "";
    describe();
    input.focus();
  };

  function describe() {
    const [file] = input.files;
    zone.classList.toggle("filled", Boolean(file));
    fill(
      zone.lastChild,
      icon(file ? "file" : "upload"),
      h("strong", file ? file.name : label),
      h("span.muted.small", file ? bytes(file.size) : help),
      file &&
        h(
          "button.quiet",
          { type: "button", "aria-label": `Remove ${file.name}`, onclick: clear },
          icon("close"),
        ),
    );
  }

  for (const type of ["dragenter", "dragleave", "drop"]) {
    input.addEventListener(type, () => zone.classList.toggle("over", type === "dragenter"));
  }
  describe();
  return zone;
}
