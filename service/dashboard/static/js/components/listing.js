import { h } from "../dom.js";

// The browser lays out only the blocks in view, yet its search still finds the rest.
const LINES_PER_BLOCK = 200;

/** Numbered lines of code. */
export function listing(name, lines) {
  const blocks = Array.from({ length: Math.ceil(lines.length / LINES_PER_BLOCK) }, (_, index) => {
    const start = index * LINES_PER_BLOCK;
    const own = lines.slice(start, start + LINES_PER_BLOCK).map((line) => h("code", line, "\n"));
    return h("pre", { style: { counterReset: `line ${start}` } }, own);
  });
  return h("div.card.flush.listing", { role: "region", "aria-label": name }, blocks);
}
