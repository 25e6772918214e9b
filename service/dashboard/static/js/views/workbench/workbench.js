// The pipeline workbench: an editor, and under it what the last lowering did.
import { json, text } from "../../api.js";
import { pageHeading } from "../../components/blocks.js";
import { problem } from "../../components/problem.js";
import { h } from "../../dom.js";
import { later, refresh } from "../../router.js";
import { editor } from "./editor.js";
import { examplesCard, passesCard, recentCard } from "./library.js";
import { outcome } from "./outcome.js";
import { stepsSection } from "./steps.js";
import { resource } from "./urls.js";

const POLL_MS = 500;
const BYTECODE = "ML\uFFFDR";
const LONGEST_EDITABLE = 2_000_000;

export async function workbenchView({ id, query, signal }) {
  const lowering = id ? await json(resource(id), { signal }) : null;
  const form = editor(lowering, lowering && (await editableSource(lowering, signal)), signal);
  const heading = pageHeading(
    lowering?.name ?? "Workbench",
    "Lower MLIR or a model through any pipeline, and see what each pass does.",
    lowering && h("a.button", { href: "/workbench" }, "Start again"),
  );
  if (!lowering) {
    const [examples, recent] = await Promise.all([examplesCard(form, signal), recentCard(signal)]);
    const columns = h("div.with-aside", h("div.stack", form.element, passesCard(signal)), h("div.stack", examples, recent));
    return { title: "Workbench", content: [heading, columns] };
  }
  const done = lowering.status === "done";
  return {
    title: `${lowering.name} · Workbench`,
    content: [
      heading,
      h(
        "div.columns.wide.workbench-top",
        h("div.stack", form.element, passesCard(signal)),
        done ? outcome(lowering, form) : unfinished(lowering, signal),
      ),
      done && stepsSection(lowering, query, signal),
    ],
  };
}

function unfinished(lowering, signal) {
  if (lowering.problem) return problem("This could not be lowered", lowering.problem);
  if (lowering.status !== "cancelled") later(refresh, POLL_MS, signal);
  return h("p.card.muted", { role: "status" }, `This lowering is ${lowering.status}.`);
}

/** Null for a model or bytecode, which stay on the server. */
async function editableSource(lowering, signal) {
  if (lowering.source_format === "model" || lowering.options.example) return null;
  const source = await text(resource(lowering.id, "/source"), { signal });
  const binary = source.startsWith(BYTECODE) || source.includes("\0");
  return binary || source.length > LONGEST_EDITABLE ? null : source;
}
