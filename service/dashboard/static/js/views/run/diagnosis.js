// Where a run first departs from eager. A failing run is diagnosed as soon as this tab opens.
import { json } from "../../api.js";
import { banner, card, empty, facts, notes } from "../../components/blocks.js";
import { download } from "../../components/download.js";
import { OUTCOMES } from "../../components/outcome.js";
import { problem } from "../../components/problem.js";
import { fill, h } from "../../dom.js";
import * as format from "../../format.js";
import { runResource } from "../../urls.js";
import { layerSections, nodeAnchor } from "./layers.js";

const BLAME = {
  import: "Import: it is wrong on the reference pipeline too.",
  optimisation: "Optimisation: it is right on the reference pipeline.",
  rounding:
    "Rounding: no operation is wrong. The tolerance is tighter than the arithmetic, or the model amplifies small errors.",
  capture: "Capture: the captured graph differs from the model even when PyTorch runs it.",
};

const NEARER = {
  compiled: "The compiled result",
  eager: "Eager's result",
  equal: "Neither: they are equally near",
};

const METHOD =
  "Every operation is compared with eager and with float64, which tells rounding drift from a wrong kernel.";

export async function diagnosisTab(run, { signal }) {
  const resource = runResource(run.id, "/diagnosis");
  if (run.diagnosed) return findings(await json(resource, { signal }), resource);

  const panel = h("div.page");
  async function diagnose() {
    const cost = h("p", `${METHOD} It takes a few times as long as the run did.`);
    fill(panel, banner({ ...OUTCOMES.running, title: "Diagnosing…", role: "status" }, cost));
    try {
      fill(panel, findings(await json(resource, { method: "POST", signal }), resource));
    } catch (error) {
      fill(
        panel,
        problem("The diagnosis ended in an error", error, h("button", { onclick: diagnose }, "Try again")),
      );
    }
  }
  if (run.parity.verdict === "fail") diagnose();
  else
    fill(
      panel,
      empty("Look inside, layer by layer", METHOD, h("button.primary", { onclick: diagnose }, "Diagnose")),
    );
  return panel;
}

function findings(diagnosis, resource) {
  const { first_divergence: first, nodes, summary } = diagnosis;
  const index = nodes.findIndex((node) => node.node === first?.node);
  const outcome = OUTCOMES[first?.blame === "rounding" ? "inconclusive" : first ? "fail" : diagnosis.verdict];
  const title = first
    ? `First divergence: ${first.op}${first.module && ` in ${first.module}`}`
    : "No operation diverges";
  const action =
    diagnosis.has_subgraph && download("Failing subgraph", `${resource}/subgraph`, "subgraph.pt2");
  return [
    banner({ ...outcome, title, action }, h("p", summary)),
    notes(diagnosis.notes),
    nodes.length > 0 && layerSections(nodes, index, first && divergenceCard(diagnosis, index)),
  ];
}

function divergenceCard({ first_divergence: first, method, input }, index) {
  const { max_abs_error, max_rel_error, mismatched } = first.error;
  return card(
    { title: "The first divergence", level: "h2" },
    facts(
      [
        "Operation",
        [index < 0 ? first.node : h("a", { href: `#${nodeAnchor(index)}` }, first.node), ` (${first.op})`],
      ],
      ["Module", first.module],
      ["Source", first.source && h("code", first.source)],
      [
        "Error",
        `${format.number(max_abs_error)} (${format.number(max_rel_error)} relative); ${format.plural(mismatched, "element")} outside the tolerance`,
      ],
      ["Nearer to float64", NEARER[first.nearer_float64]],
      ["Cause", BLAME[first.blame]],
      ["Faulty step", first.step],
      ["Kernel", first.kernel],
      ["Failing subgraph", first.subgraph.join(", ")],
      ["Input", input !== "given" && input],
      [
        "Compared at",
        method === "kernel_boundaries" &&
          "The real kernel boundaries, as exposing every operation hid the fault.",
      ],
    ),
  );
}
