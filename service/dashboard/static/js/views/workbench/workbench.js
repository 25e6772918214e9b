// The pipeline workbench: an editor, and beside it what the last lowering did.
import { json, request } from "../../api.js";
import { banner, pageHeading } from "../../components/blocks.js";
import { attempt, deleteButton } from "../../components/dialog.js";
import { OUTCOMES, isActive } from "../../components/outcome.js";
import { problem } from "../../components/problem.js";
import { fill, h } from "../../dom.js";
import { watch } from "../../live.js";
import { keepingPlace, navigate } from "../../router.js";
import { discardDraft, editor } from "./editor.js";
import { examplesCard, passesCard, recentCard } from "./library.js";
import { outcome } from "./outcome.js";
import { stepsSection } from "./steps.js";
import { resource } from "./urls.js";

const POLL_MS = 300;
const LONGEST_EDITABLE = 2_000_000;
const ABOUT = "Lower MLIR or a model through any pipeline, and see what each pass does.";

function startAgain() {
  const onclick = () => (discardDraft(), navigate("/workbench"));
  return h("button", { type: "button", onclick }, "Start again");
}

export async function workbenchView({ signal }) {
  const form = editor({ signal });
  const library = await Promise.all([examplesCard(form, signal), recentCard(signal)]);
  const columns = h(
    "div.with-aside",
    h("div.stack", form.element, passesCard(signal)),
    h("div.stack", library),
  );
  return { title: "Workbench", content: [pageHeading("Workbench", ABOUT, startAgain()), columns] };
}

export async function loweringView({ id, query, signal }) {
  const lowering = await json(resource(id), { signal });
  const [source, inputs] = await Promise.all([
    lowering.source_format === "model" || lowering.options.example ? null : editable(id, "/source", signal),
    lowering.inputs_filename && editable(id, "/inputs", signal),
  ]);
  const [heading, result, steps] = [h("div"), h("div"), h("div.workbench-result")];
  const stale = h(
    "p.card.small",
    { role: "status" },
    "The form has changed since this result. Lower it again.",
  );
  const results = h("div.stack.workbench-result", stale, result);

  function onState(state) {
    stale.hidden = !state;
    for (const part of [results, steps])
      Object.assign(part, { hidden: state === "sent" }).dataset.state = state;
  }

  const form = editor({ earlier: lowering, texts: { source, inputs }, onState, signal });

  async function show(latest) {
    const list = latest.status === "done" && (await stepsSection(latest, query, signal));
    const draw = () => {
      fill(heading, pageHeading(latest.name, ABOUT, startAgain(), action(latest, show, signal)));
      fill(result, list ? outcome(latest, form) : unfinished(latest));
      fill(steps, list);
    };
    if (heading.isConnected) keepingPlace(draw);
    else draw();
  }

  await show(lowering);
  if (isActive(lowering))
    watch(
      resource(id),
      { known: lowering, ms: POLL_MS, signal },
      (latest) => (show(latest), !isActive(latest)),
    );
  const top = h("div.columns.wide.workbench-top", h("div.stack", form.element, passesCard(signal)), results);
  return {
    title: `${lowering.name} · Workbench`,
    content: [heading, top, steps],
    target: query.step && steps.querySelector("[aria-current]"),
  };
}

function action(lowering, show, signal) {
  if (!isActive(lowering)) {
    const consequence = `The source and steps of ${lowering.name} are removed for good.`;
    return deleteButton({
      noun: "lowering",
      consequence,
      resource: resource(lowering.id),
      next: () => "/workbench",
      signal,
    });
  }
  const onclick = attempt("The lowering could not be cancelled", async () =>
    show(await json(resource(lowering.id, "/cancel"), { method: "POST" })),
  );
  return h("button", { onclick }, "Cancel");
}

function unfinished({ status, problem: failure }) {
  if (status === "failed") return problem("This could not be lowered", failure);
  const title =
    { queued: "Waiting for a free worker", running: "Lowering…" }[status] ?? "The lowering was cancelled";
  return banner({ ...OUTCOMES[status], title, role: "status" });
}

/** A stored file's text, or null if it is binary or too long to edit. */
async function editable(id, part, signal) {
  const response = await request(resource(id, part), { signal });
  if (response.headers.get("Content-Length") > LONGEST_EDITABLE)
    return response.body.cancel().then(() => null);
  const text = await response.text();
  return /\0|^ML\uFFFDR/.test(text) ? null : text.replace(/\r\n?/g, "\n");
}
