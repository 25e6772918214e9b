import { h } from "../dom.js";

/**
 * A table that scrolls sideways by itself in a narrow window.
 * A column is `{title, cell(row, index), kind, sorted}`: `kind` holds CSS classes and `sorted` is its aria-sort.
 */
export function table(name, columns, rows, rowAttributes = () => ({})) {
  const shown = columns.filter(Boolean);
  const header = ({ title, kind, sorted }) =>
    h("th", { scope: "col", class: kind, "aria-sort": sorted }, title);
  const line = (row, index) =>
    h(
      "tr",
      rowAttributes(row),
      shown.map(({ cell, kind }) => h("td", { class: kind }, cell(row, index))),
    );
  const head = h("thead", h("tr", shown.map(header)));
  const element = h("table", { "aria-label": name }, head, h("tbody", rows.map(line)));
  // With nothing inside to focus, the keyboard could not scroll it.
  return h("div.table-scroll", { tabindex: element.querySelector("a, input") ? null : 0 }, element);
}
