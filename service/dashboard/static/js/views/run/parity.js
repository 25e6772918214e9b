// Which outputs and trials passed, and which output is drawn (`?output=NAME`; by default the worst).
import { card, empty, notes, section } from "../../components/blocks.js";
import { verdictBadge } from "../../components/outcome.js";
import { table } from "../../components/table.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runPage, url } from "../../urls.js";
import { outputDetail } from "./output.js";

const RESULT_COLUMNS = [
  { title: "Verdict", cell: (result) => verdictBadge(result.verdict) },
  { title: "Worst error", kind: "number", cell: (result) => format.number(result.max_abs_error) },
  { title: "Outside tolerance", kind: "number", cell: (result) => format.count(result.mismatched) },
];

export function paritySection(run, chosenName) {
  const named = (tensors, name) => tensors.find((tensor) => tensor.name === name);
  const results = [
    ...run.parity.outputs.map((result) => ({
      ...result,
      label: format.outputName(result.name, run.outputs),
      compiled: named(run.outputs, result.name),
      eager: named(run.eager_outputs, result.name),
    })),
    ...run.parity.state,
  ];
  if (!results.length)
    return section("Parity", empty("Nothing to compare", "The model returns no tensor and no number."));
  const chosen = named(results, chosenName) ?? named(results, run.parity.worst?.name) ?? results[0];
  const other = run.parity.worst?.trial;
  return section(
    "Parity",
    other && trialsCard(run.parity),
    other && notes([`The verdict comes from the input “${other}”. What follows is about the given input.`]),
    run.max_error != null && notes(["Marks below show elements outside their own tolerance, which a budget allows."]),
    results.length > 1 && outputsTable(run, results, chosen),
    outputDetail(chosen),
    !other && trialsCard(run.parity),
  );
}

function outputsTable(run, results, chosen) {
  const link = (result) =>
    h(
      "a.name",
      { href: url(runPage(run.id), { output: result.name }), "aria-current": result === chosen && "true" },
      result.label ?? result.name,
    );
  const type = ({ compiled }) =>
    compiled ? `${compiled.dtype} ${format.shape(compiled.shape)}` : "changed by the call";
  const columns = [
    { title: "Output", kind: "wraps", cell: link },
    { title: "Type", kind: "mono muted nowrap", cell: type },
    ...RESULT_COLUMNS,
  ];
  return h(
    "div.card.flush.bounded",
    table("Outputs", columns, results, (result) => ({ class: result === chosen && "chosen" })),
  );
}

function trialsCard({ trials, worst_trial }) {
  if (!trials.length) return null;
  const name = (trial) => [trial.name, trial.name === worst_trial && h("strong", " (worst)")];
  const columns = [
    { title: "Input", kind: "nowrap", cell: name },
    ...RESULT_COLUMNS,
    { title: "Reason", kind: "muted prose", cell: (trial) => trial.reason },
  ];
  return card(
    {
      title: "Other inputs tried",
      caption: "The verdict is the worst of all. The charts show the given input.",
    },
    table("Trials", columns, trials),
  );
}
