// Boxes for files. Files that are dropped or chosen together are sorted into their boxes.
import { fill, h } from "../dom.js";
import { bytes } from "../format.js";
import { icon } from "./icon.js";

/** The box for inputs, but for its label. */
export const INPUTS = {
  name: "inputs",
  help: ".npz, .npy, safetensors, JSON or torch.save",
  pattern: /\.(np[yz]|json|safetensors)$|input.*\.pth?$/i,
};

/**
 * Each box is `{name, label, help, pattern, stored}`: `pattern` matches the names of its files, and `stored`
 * names a file that the server holds, which fills the box until it is replaced or removed.
 * Gives `{element, files(), ...}`, with each box under its name. Drops are taken anywhere on the page.
 */
export function dropzones(signal, ...boxes) {
  const zones = boxes.map((box) => dropzone(box, take));
  const message = h("p.danger", { role: "alert", hidden: true });
  const element = h(
    "div.stack",
    h(
      "div.columns.narrow",
      zones.map((zone) => zone.element),
    ),
    message,
  );

  function take(files, target) {
    message.hidden = files.length <= zones.length;
    fill(message, `${files.length} files came, but there is room for ${zones.length}. None was taken.`);
    element.closest("details")?.setAttribute("open", "");
    if (!message.hidden) return zones.forEach((zone) => zone.set(zone.file));
    const sorted = files.length === 1 && target ? new Map([[target, files[0]]]) : sort(files, zones);
    for (const zone of zones) zone.set(sorted.get(zone) ?? zone.file);
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function dragged(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    const target = zones.find((zone) => zone.element.contains(event.target));
    for (const zone of zones)
      zone.element.classList.toggle("over", zone === target && event.type === "dragover");
    if (event.type === "drop") take([...event.dataTransfer.files], target);
  }

  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, dragged, { signal });
  const byName = (read) => Object.fromEntries(zones.map((zone) => [zone.name, read(zone)]));
  return { element, files: () => byName((zone) => zone.file), ...byName((zone) => zone) };
}

/** By name where a pattern matches. The others fill the boxes that are left, the largest first. */
function sort(files, zones) {
  const left = new Set(files.toSorted((a, b) => b.size - a.size));
  const sorted = new Map();
  for (const fits of [(zone, file) => zone.pattern?.test(file.name), () => true]) {
    for (const zone of zones.filter((each) => !sorted.has(each))) {
      const file = [...left].find((each) => fits(zone, each));
      if (left.delete(file)) sorted.set(zone, file);
    }
  }
  return sorted;
}

/** A file input stretched invisibly over its box, so the browser itself handles clicks and keys. */
function dropzone({ name, label, help, pattern, stored }, take) {
  const onchange = () => take([...input.files], zone);
  const input = h("input", { type: "file", multiple: true, "aria-label": label, onchange });
  const text = h("div.dropzone-text");
  const zone = { name, pattern, stored, file: null, element: h("div.dropzone", input, text), set, clear };

  function clear() {
    zone.stored = null;
    set(null);
  }

  function remove() {
    clear();
    input.focus();
    zone.element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function set(file) {
    input.value = "";
    Object.assign(zone, { file, stored: file ? null : zone.stored });
    const shown = file?.name ?? zone.stored;
    zone.element.classList.toggle("filled", Boolean(shown));
    fill(
      text,
      icon(shown ? "file" : "upload"),
      h("strong", shown ?? label),
      h("span.muted.small", file ? bytes(file.size) : shown ? "Stored on the server" : help),
      shown &&
        h(
          "button.quiet",
          { type: "button", "aria-label": `Remove ${shown}`, onclick: remove },
          icon("close"),
        ),
    );
  }

  set(null);
  return zone;
}
