// Each layer's precision, and the candidates that a search tried, for a run that asked for one.
import { candidatesChart } from "../../charts/candidates.js";
import { card, section } from "../../components/blocks.js";
import { download } from "../../components/download.js";
import { table } from "../../components/table.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runResource } from "../../urls.js";

const counted = (counts) =>
  Object.entries(counts)
    .toSorted((a, b) => b[1] - a[1])
    .map(([precision, count]) => `${format.count(count)} ${precision}`)
    .join(", ");

export function precisionSection(run) {
  if (!run.plan) return null;
  return section("Precision", run.candidates.length > 0 && searchCards(run), layersCard(run));
}

function searchCards({ candidates, max_error: budget }) {
  const outcome = (each) =>
    each.chosen ? h("strong", "Chosen") : each.within_budget ? "Not faster" : "Over the budget";
  const columns = [
    {
      title: "Candidate",
      cell: (each) => [h("div.nowrap", each.name), h("div.muted.small", counted(each.layers))],
    },
    { title: "Speed", kind: "number", cell: (each) => format.ratio(each.speedup) },
    { title: "Error", kind: "number", cell: (each) => format.share(each.error) },
    { title: "With margin", kind: "number optional", cell: (each) => format.share(each.bound) },
    { title: "Outcome", cell: outcome },
  ];
  const caption = "Each was compiled, and judged on samples that calibration did not see.";
  return h(
    "div.columns.wide",
    card({ title: "Speed against error", caption }, candidatesChart(candidates, budget)),
    h(
      "div.dense.bounded",
      card(
        { title: "Candidates", caption: "The margin allows for inputs outside the dataset." },
        table("Candidates", columns, candidates, (each) => ({ class: each.chosen && "chosen" })),
      ),
    ),
  );
}

function layersCard({ id, layers }) {
  const isMeasured = layers.some((layer) => layer.error !== null);
  const scales = { dataset: "scaled by the dataset", call: "scaled by each call" };
  const columns = [
    { title: "Layer", kind: "mono wraps", cell: (layer) => layer.name },
    {
      title: "Precision",
      kind: "nowrap",
      cell: (layer) => [layer.precision, layer.scales && h("span.muted", `, ${scales[layer.scales]}`)],
    },
    isMeasured && { title: "Error it adds", kind: "number", cell: (layer) => format.share(layer.error) },
    isMeasured && { title: "Time it saves", kind: "number", cell: (layer) => saved(layer.saved_ms) },
  ];
  const why = { title: "Why it is kept wide", kind: "prose", cell: (layer) => layer.reason };
  const wide = layers.filter((layer) => layer.reason);
  const counts = {};
  for (const { precision } of layers) counts[precision] = (counts[precision] ?? 0) + 1;
  const caption = layers.length
    ? `${counted(counts)}. ${wide.length ? `${format.count(wide.length)} kept wide:` : "None was kept wide."}`
    : "The model has no product with a weight.";
  return h(
    "div.dense.bounded",
    card(
      { title: "Layers", caption },
      wide.length > 0 && table("Layers kept wide", [...columns.slice(0, 2), why], wide),
      layers.length > wide.length &&
        h("details", h("summary.muted.small", "Every layer"), table("Every layer", columns, layers)),
      h(
        "div.row",
        download("Plan", runResource(id, "/plan"), "plan.json"),
        h("span.muted.small", "It repeats this build, with no dataset."),
      ),
    ),
  );
}

const saved = (ms) => (ms < 0 ? `−${format.milliseconds(-ms)}` : format.milliseconds(ms));
