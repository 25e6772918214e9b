// The IR after each stage: `?stage=NAME`.
import { text } from "../../api.js";
import { switcher } from "../../components/blocks.js";
import { download } from "../../components/download.js";
import { listing } from "../../components/listing.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runPage, runResource, url } from "../../urls.js";

const STAGES = {
  torch: { label: "Torch", about: "The captured graph, in torch-mlir's Torch dialect." },
  tosa: { label: "TOSA", about: "After import. An operation that TOSA cannot express is already Linalg." },
  linalg: { label: "Linalg", about: "Linalg on tensors, from which the kernels are made." },
  llvm: { label: "LLVM", about: "What is compiled to machine code." },
};

export async function irTab(run, { query, signal }) {
  const stage = Object.hasOwn(STAGES, query.stage) ? query.stage : "tosa";
  const resource = runResource(run.id, `/ir/${stage}`);
  const lines = (await text(resource, { signal })).trimEnd().split("\n");
  const link = ([name, { label }]) => ({
    label,
    href: url(runPage(run.id, "/ir"), { stage: name }),
    current: name === stage,
  });
  return h(
    "div.stack",
    h(
      "div.heading",
      h("div", switcher("choices", "Stage", Object.entries(STAGES).map(link))),
      download("Download", resource, `${stage}.mlir`),
    ),
    h(
      "p.muted",
      `${STAGES[stage].about} ${format.plural(lines.length, "line")}; large constants are elided.`,
    ),
    listing(`${STAGES[stage].label} IR`, lines),
  );
}
