import { h } from "../dom.js";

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

export const numberInput = (attributes) => h("input", { type: "number", min: 0, step: "any", ...attributes });
