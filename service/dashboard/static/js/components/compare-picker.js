// The ticking of two runs to compare. Ticks last through sorting, paging and other pages, so they are always listed.
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { navigate } from "../router.js";
import { recall, remember } from "../session.js";
import { comparePage } from "../urls.js";
import { icon } from "./icon.js";

const ticked = () => recall("ticks") ?? [];
const isTicked = (id) => ticked().some((run) => run.id === id);
const describe = (run) => `${run.name} of ${format.date(run.created_at, { precise: true })}`;

export function untick(id) {
  remember(
    "ticks",
    ticked().filter((run) => run.id !== id),
  );
}

/** A column of tick boxes, the list of what is ticked, and the button that compares those, the older first. */
export function comparePicker() {
  const button = h("button", { type: "button", onclick: compare });
  const list = h("div.row.ticks", { role: "group", "aria-label": "Ticked runs" });

  function compare() {
    const [a, b] = ticked().toSorted((x, y) => new Date(x.created_at) - new Date(y.created_at));
    navigate(comparePage(a?.id, b?.id));
  }

  /** A third tick takes the place of the first. */
  function toggle({ id, name, created_at }) {
    if (isTicked(id)) untick(id);
    else remember("ticks", [...ticked(), { id, name, created_at }].slice(-2));
    for (const box of document.querySelectorAll("input.tick")) box.checked = isTicked(box.dataset.key);
    show();
  }

  function show() {
    const { length } = ticked();
    button.textContent = length ? `Compare (${length} of 2)` : "Compare";
    button.classList.toggle("primary", length === 2);
    const chip = (run) =>
      h(
        "button.chip",
        {
          type: "button",
          "aria-label": `Untick ${describe(run)}`,
          onclick: () => (toggle(run), button.focus()),
        },
        h("span", describe(run)),
        icon("close"),
      );
    fill(list, ticked().map(chip));
  }

  const tickBox = (run) =>
    h("input.tick", {
      type: "checkbox",
      "aria-label": `Select ${describe(run)}`,
      "data-key": run.id,
      checked: isTicked(run.id),
      onchange: () => toggle(run),
    });

  show();
  return {
    button,
    list,
    column: { title: h("span.unseen", "Select"), kind: "tight optional", cell: tickBox },
  };
}
