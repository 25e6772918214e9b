// Plain containers that views are laid out with.
import { h } from "../dom.js";
import { icon } from "./icon.js";

export const pageHeading = (title, subtitle, ...actions) =>
  h("header.heading", h("div", h("h1", title), subtitle && h("p.muted", subtitle)), h("div.row", actions));

export const section = (title, ...content) => h("section.stack", h("h2", title), content);

/** `level` is the heading's rank: "h3" inside a section, "h2" directly on a page. */
export const card = ({ title, caption, level = "h3" }, ...content) =>
  h("div.card.stack", h("header", h(level, title), caption && h("p", caption)), content);

export const empty = (title, explanation, ...actions) =>
  h("div.card.empty", h("h2", title), h("p", explanation), h("div.row", actions));

/** Headline figures, each `[label, value, detail]`. */
export const stats = (...figures) =>
  h(
    "dl.stats",
    figures.map(([label, value, detail]) => h("div", h("dt", label), h("dd", value), h("dd", detail))),
  );

/** `[label, value]` pairs; a pair with no value is left out. */
export const facts = (...pairs) =>
  h(
    "dl.facts",
    pairs.filter(([, value]) => value).map(([label, value]) => [h("dt", label), h("dd", value)]),
  );

export const notes = (texts) =>
  texts.length > 0 &&
  h(
    "ul.notes",
    { "aria-label": "Notes" },
    texts.map((note) => h("li", icon("note"), note)),
  );

export const banner = ({ tone, symbol, title, role, action }, ...content) =>
  h(`div.banner.tone-${tone}`, { role }, icon(symbol), h("div.stack", h("h2", title), content), action);

/** Links of which one is current, each `{label, href, current}`. `kind` is "tabs" or "choices". */
export const switcher = (kind, name, links) =>
  h(
    `nav.${kind}`,
    { "aria-label": name },
    links.map(({ label, href, current }) => h("a", { href, "aria-current": current && "page" }, label)),
  );
