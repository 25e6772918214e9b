// What the workbench has ready: examples, earlier lowerings and the list of passes.
import { json } from "../../api.js";
import { card } from "../../components/blocks.js";
import { attempt } from "../../components/dialog.js";
import { field } from "../../components/fields.js";
import { icon } from "../../components/icon.js";
import { runBadge } from "../../components/outcome.js";
import { problem } from "../../components/problem.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { url } from "../../urls.js";
import { page } from "./urls.js";

const RECENT = 8;
const PASSES_SHOWN = 30;

export async function examplesCard(form, signal) {
  const { examples } = await json("/v1/lowerings/examples", { signal });
  const button = (example) =>
    h(
      "button.example",
      { type: "button", onclick: attempt("The example could not be started", () => form.load(example)) },
      h("strong", example.name),
      h("span.muted.small", example.description),
      icon("next"),
    );
  return card(
    { title: "Examples", caption: "One click lowers and runs it.", level: "h2" },
    h("div.examples", examples.map(button)),
  );
}

export async function recentCard(signal) {
  const list = h("ul.workbench-list");
  const older = h(
    "button",
    { type: "button", onclick: attempt("The lowerings could not be listed", extend) },
    "Show older",
  );
  const line = (lowering) =>
    h(
      "li.row",
      h("a", { href: page(lowering.id) }, lowering.name),
      h("span.muted.small", format.date(lowering.created_at)),
      lowering.status !== "done" && runBadge(lowering),
    );
  let cursor;

  async function extend() {
    const { lowerings, next } = await json(url("/v1/lowerings", { limit: RECENT, cursor }), { signal });
    list.append(...lowerings.map(line));
    cursor = next;
    older.hidden = !next;
  }

  await extend();
  return list.hasChildNodes() && card({ title: "Recent", level: "h2" }, list, h("div.row", older));
}

export function passesCard(signal) {
  const found = h("ul.workbench-list");
  const search = h("input", { type: "search", name: "pass", oninput: show });
  let passes;

  function show() {
    const wanted = (passes ?? []).filter(({ name }) => name.includes(search.value.trim().toLowerCase()));
    const line = ({ name, anchor, options }) =>
      h(
        "li",
        h("code", name),
        h("span.muted.small", ` on ${anchor}`),
        h(
          "p.muted.small",
          Object.entries(options)
            .map(([option, value]) => (value ? `${option}=${value}` : option))
            .join(" · "),
        ),
      );
    const rest = wanted.length - PASSES_SHOWN;
    fill(
      found,
      wanted.slice(0, PASSES_SHOWN).map(line),
      rest > 0 && h("li.muted", `and ${rest} more`),
      !wanted.length && h("li.muted", "No pass has that in its name."),
    );
  }

  async function ontoggle() {
    try {
      passes ??= (await json("/v1/lowerings/passes", { signal })).passes;
      show();
    } catch (error) {
      fill(found, h("li", problem("The passes could not be listed", error)));
    }
  }

  return h(
    "details.card.options",
    { ontoggle },
    h("summary", "Available passes"),
    h("div.stack", field("Find a pass", search), found),
  );
}
