// A run with no report: its stages as they pass, or the one that it stopped in.
import { banner, card } from "../../components/blocks.js";
import { icon } from "../../components/icon.js";
import { OUTCOMES, isActive } from "../../components/outcome.js";
import { problem } from "../../components/problem.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { watch } from "../../live.js";
import { refresh } from "../../router.js";
import { runResource } from "../../urls.js";
import { inputsForm, needsInputs } from "./inputs.js";
import { reproduceSection } from "./reproduce.js";

const POLL_MS = 300;

// A stage that only some runs have, such as exporting a bundled example, is listed when it begins.
const STAGES = {
  load: "Load the model",
  inputs: "Read the inputs",
  capture: "Capture the graph",
  import: "Import to TOSA",
  compile: "Compile to native code",
  run: "Run the compiled model",
  parity: "Compare the outputs",
  timing: "Time both sides",
};

export function unfinishedRun(run, signal) {
  const stages = h("ol.stages", stageItems(run));
  const list = card({ title: "Stages", level: "h2" }, stages);
  if (run.status === "failed") {
    const retry = h("a.button", { href: "/new" }, "Upload another");
    const failure = problem("The run ended in an error", run, retry);
    return [failure, needsInputs(run) && inputsForm(run, signal), list, reproduceSection(run)];
  }
  if (run.status === "cancelled")
    return [banner({ ...OUTCOMES.cancelled, title: "The run was cancelled" }), list, reproduceSection(run)];

  const status = h("p", describe(run));
  watch(runResource(run.id), { known: run, ms: POLL_MS, signal }, (latest) => {
    if (!isActive(latest)) return refresh();
    fill(status, describe(latest));
    fill(stages, stageItems(latest));
  });
  return [banner({ ...OUTCOMES.running, title: "In progress", role: "status" }, status), list];
}

const OCCASIONAL = { precision: "Calibrate, and choose precisions", dataset: "Judge the dataset" };
const stageName = (stage) => STAGES[stage] ?? OCCASIONAL[stage] ?? format.sentence(stage);

function describe({ status, progress }) {
  if (status === "queued") return "Waiting for a free worker. You can leave this page; the run goes on.";
  return progress.length ? `${stageName(progress.at(-1).stage)}…` : "Starting a worker…";
}

function stageItems({ status, progress }) {
  const item = (stage, { tone, symbol, label }) =>
    h(
      `li.tone-${tone}`,
      h("span.toned", icon(symbol)),
      h("span", stageName(stage)),
      h("span.muted.number", label),
    );
  const begun = progress.map(({ stage, elapsed_s }, index) => {
    const next = progress[index + 1];
    return item(
      stage,
      next
        ? { tone: "pass", symbol: "check", label: format.seconds(next.elapsed_s - elapsed_s) }
        : OUTCOMES[status],
    );
  });
  const order = Object.keys(STAGES);
  const ahead = order.slice(Math.max(-1, ...progress.map(({ stage }) => order.indexOf(stage))) + 1);
  return [begun, ahead.map((stage) => item(stage, { tone: "neutral", symbol: "waiting" }))];
}
