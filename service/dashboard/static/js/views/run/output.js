// One output's errors, drawn from the summary that the server made of it.
import { errorHeatMap } from "../../charts/heat-map.js";
import { errorHistogram } from "../../charts/histogram.js";
import { parityScatter } from "../../charts/scatter.js";
import { card, facts } from "../../components/blocks.js";
import { badge, verdictBadge } from "../../components/outcome.js";
import { table } from "../../components/table.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";

const FIRST_VALUES = 8;

export function outputDetail(result) {
  const { summary, compiled } = result;
  const dtype = compiled?.dtype ?? "float32";
  const about = aboutCard(result, dtype);
  if (!result.elements || !summary) return about;
  const drawn = result.elements > 1 ? charts(result, dtype) : [];
  if (!summary.worst.length) return h("div.columns.wide", about, drawn);
  return [
    drawn.length > 0 && h("div.columns", drawn),
    h("div.columns.wide", about, worstCard(summary.worst, dtype)),
  ];
}

/** Those of the three charts that have anything to show. */
function charts({ summary, compiled, elements, atol }, dtype) {
  const { histogram, scatter, heat_map: map, exact, non_finite: nonFinite } = summary;
  const shape = compiled?.shape ?? [map.rows, map.columns];
  const tally = `${format.percent(exact / elements)} exactly equal${nonFinite ? `; ${format.count(nonFinite)} not finite` : ""}.`;
  const sampled = scatter.eager.length < elements - nonFinite;
  const sample = sampled ? `A sample of ${scatter.eager.length}, with the worst.` : "Every finite element.";
  return [
    histogram.counts.length &&
      card({ title: "Error histogram", caption: tally }, errorHistogram(histogram, atol)),
    scatter.eager.length &&
      card({ title: "Compiled against eager", caption: sample }, parityScatter(scatter, dtype)),
    summary.worst.length &&
      card({ title: "Where errors lie", caption: "The largest in each block." }, errorHeatMap(map, shape)),
  ].filter(Boolean);
}

function aboutCard(result, dtype) {
  const { compiled, eager, float64, elements } = result;
  const type = (tensor) => tensor && h("code", `${tensor.dtype} ${format.shape(tensor.shape)}`);
  const sameType = type(compiled)?.textContent === type(eager)?.textContent;
  const bothSides = (spell) => `compiled ${spell("compiled")}; eager ${spell("eager")}`;
  const nonFinite = (side) =>
    `${format.count(result[`${side}_non_finite`].nan)} NaN, ${format.count(result[`${side}_non_finite`].infinite)} infinite`;
  const distance = (side) =>
    `${format.number(float64[`${side}_max`])} at worst, ${format.number(float64[`${side}_rms`])} RMS`;
  const hasNonFinite = [result.compiled_non_finite, result.eager_non_finite].some(
    ({ nan, infinite }) => nan + infinite,
  );
  return card(
    {
      title: h("span.row", result.label ?? result.name, verdictBadge(result.verdict)),
      caption: result.reason,
    },
    facts(
      ["Type", sameType ? type(compiled) : bothSides((side) => type(result[side])?.textContent ?? "none")],
      ["Elements", elements ? format.count(elements) : sameType && "None: the output is empty"],
      ["Tolerance", elements > 0 && format.tolerance(result)],
      ["RMS error", elements > 1 && format.isFloat(dtype) && format.number(result.rms_error)],
      ["Not finite", hasNonFinite && bothSides(nonFinite)],
      ["From float64", float64 && bothSides(distance)],
      ["Compiled", firstValues(compiled)],
      ["Eager", firstValues(eager)],
    ),
    elements > 0 &&
      !result.summary &&
      h("p.muted", "This output has no charts. Download the outputs to look further."),
  );
}

function firstValues(tensor) {
  if (!tensor?.data?.length) return null;
  const values = tensor.data.slice(0, FIRST_VALUES).map((value) => format.element(value, tensor.dtype));
  return h("code", values.join(", "), tensor.data.length > FIRST_VALUES && ", …");
}

function worstCard(elements, dtype) {
  const value = (side) => ({
    title: format.sentence(side),
    kind: "number mono",
    cell: (element) => format.element(element[side], dtype),
  });
  const error = ({ abs_error, mismatched }) =>
    mismatched
      ? [
          badge({ label: format.number(abs_error), tone: "fail", symbol: "fail" }),
          h("span.unseen", " outside the tolerance"),
        ]
      : format.number(abs_error);
  const columns = [
    { title: "Index", kind: "mono nowrap", cell: (element) => format.shape(element.index) },
    value("eager"),
    value("compiled"),
    { title: "Error", kind: "number", cell: error },
    { title: "Allowed", kind: "number muted", cell: (element) => format.number(element.allowed, 2) },
  ];
  return h(
    "div.dense",
    card(
      { title: "Worst elements", caption: "By error against what is allowed." },
      table("Worst elements", columns, elements),
    ),
  );
}
