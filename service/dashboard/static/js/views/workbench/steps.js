// Every step, and the text or diff of the chosen one: `?step=N&view=diff&only=kernel:0`. Text loads on demand.
import { text } from "../../api.js";
import { section } from "../../components/blocks.js";
import { select } from "../../components/fields.js";
import { listing } from "../../components/listing.js";
import { problem } from "../../components/problem.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { replaceAddress } from "../../router.js";
import { url } from "../../urls.js";
import { page, resource } from "./urls.js";

const NATIVE = { "llvm-ir": "LLVM IR", assembly: "Assembly" };
const MOST_LINES = 20_000;
const DIFF_CLASSES = { "+": "added", "-": "removed", "@": "hunk" };

export async function stepsSection(lowering, query, signal) {
  const entries = [
    { key: "0", name: "source", changed: true, ops: lowering.source_ops },
    ...lowering.steps.map((step) => ({ ...step, key: String(step.index) })),
    ...lowering.extras
      .filter((key) => key in NATIVE)
      .map((key) => ({ key, name: NATIVE[key], changed: true })),
  ];
  let chosen =
    entries.find(({ key }) => key === query.step) ??
    entries.find(({ index, changed }) => index && changed) ??
    entries[0];
  let requests = 0;
  const view = select(
    { name: "view", "aria-label": "View", onchange: show },
    [
      ["ir", "IR"],
      ["diff", "Diff with the step before"],
    ],
    query.view,
  );
  const only = select(
    { name: "only", "aria-label": "Narrow to", onchange: show },
    narrowings(lowering),
    query.only,
  );
  const [title, counts, body] = [h("h3"), h("p.muted.small"), h("div.workbench-text")];
  const buttons = entries.map((entry) => stepButton(entry, () => show((chosen = entry))));

  async function show(byUser) {
    if (byUser)
      replaceAddress(url(page(lowering.id), { step: chosen.key, view: view.value, only: only.value }));
    entries.forEach((entry, index) => (buttons[index].ariaCurrent = entry === chosen ? "step" : null));
    view.disabled = !chosen.index;
    fill(title, chosen.name);
    fill(counts, operations(chosen, entries[entries.indexOf(chosen) - 1]));
    const isDiff = view.value === "diff" && chosen.index;
    const [, kind, which] = /^(\w+):(.*)$/.exec(only.value) ?? [];
    const part = chosen.key in NATIVE ? `/${chosen.key}` : `/steps/${chosen.key}${isDiff ? "/diff" : ""}`;
    const request = ++requests;
    body.ariaBusy = "true";
    const content = await text(url(resource(lowering.id, part), kind ? { [kind]: which } : {}), {
      signal,
    }).then(
      (shown) => code(shown, isDiff),
      (error) => problem("This step could not be shown", error, h("button", { onclick: show }, "Try again")),
    );
    if (request !== requests) return;
    fill(body, content).ariaBusy = "false";
    body.scrollTop = 0;
  }

  await show();
  return section(
    "Steps",
    h(
      "div.workbench-steps",
      h("nav.card.flush", { "aria-label": "Steps" }, buttons),
      h("div.stack", h("div.heading", h("div", title, counts), h("div.row", view, only)), body),
    ),
  );
}

function stepButton({ index, name, changed, seconds }, onclick) {
  return h(
    changed ? "button" : "button.unchanged",
    { type: "button", onclick },
    h("span.muted", index),
    h("span", name),
    h("span.muted.small", index && (changed ? format.seconds(seconds) : "no change")),
  );
}

const narrowings = ({ kernels, lines }) => [
  ["", "The whole program"],
  ...kernels.map(({ name, nodes }, index) => [
    `kernel:${index}`,
    `Kernel ${index}: ${name} (${nodes.slice(0, 3).join(", ")})`,
  ]),
  ...lines.map(({ location, text: line }) => [`line:${location}`, `Line ${location}: ${line.slice(0, 50)}`]),
];

function operations({ ops, seconds, index }, before) {
  if (!ops) return "";
  const was = before?.ops ?? ops;
  const count = (dialect) => {
    const [now, change] = [ops[dialect] ?? 0, (ops[dialect] ?? 0) - (was[dialect] ?? 0)];
    return `${dialect} ${format.count(now)}${change ? ` (${change > 0 ? "+" : "−"}${format.count(Math.abs(change))})` : ""}`;
  };
  return [index && format.seconds(seconds), ...Object.keys({ ...ops, ...was }).map(count)]
    .filter(Boolean)
    .join(" · ");
}

function code(shown, isDiff) {
  if (!shown)
    return h(
      "p.card.muted",
      isDiff ? "This step changed nothing here." : "Nothing at this step comes from there.",
    );
  const lines = shown
    .trimEnd()
    .split("\n")
    .slice(isDiff ? 2 : 0);
  const element = listing(isDiff ? "Diff" : "IR", lines.slice(0, MOST_LINES));
  if (isDiff) {
    element.classList.add("diff");
    for (const line of element.querySelectorAll("code"))
      line.className = DIFF_CLASSES[line.textContent[0]] ?? "";
  }
  const cut = `The first ${format.count(MOST_LINES)} of ${format.count(lines.length)} lines. Narrow the view to see the rest.`;
  return [lines.length > MOST_LINES && h("p.muted", cut), element];
}
