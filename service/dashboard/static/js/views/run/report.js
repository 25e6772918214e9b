// The report of a finished run: the verdict and headline figures, then the evidence.
import { banner, notes, stats } from "../../components/blocks.js";
import { OUTCOMES } from "../../components/outcome.js";
import { timed } from "../../components/timing.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runPage, servePage } from "../../urls.js";
import { datasetSection } from "./dataset.js";
import { paritySection } from "./parity.js";
import { precisionSection } from "./precision.js";
import { reproduceSection } from "./reproduce.js";
import { speedSection } from "./speed.js";

const HEADLINES = {
  pass: "Pass: the compiled model matches eager",
  fail: "Fail: the compiled model differs from eager",
  inconclusive: "Inconclusive: parity could not be judged",
};
const BUDGET_HEADLINES = {
  pass: "Pass: the error is within the budget",
  fail: "Fail: the compiled model is not within the budget",
};

export const reportTab = (run, { query }) => [
  verdictBanner(run),
  headlineFigures(run),
  notes(run.notes),
  precisionSection(run),
  // With a budget, the dataset gives the verdict.
  run.relative_error !== null && datasetSection(run),
  paritySection(run, query.output),
  run.relative_error === null && datasetSection(run),
  speedSection(run),
  reproduceSection(run),
];

function verdictBanner({ id, precision, max_error: budget, parity: { verdict, reason } }) {
  const title = (budget !== null && BUDGET_HEADLINES[verdict]) || HEADLINES[verdict];
  const action = {
    pass: h("a.button", { href: servePage({ run: id }) }, "Serve this model"),
    fail:
      precision === "exact" &&
      h("a.button.primary", { href: runPage(id, "/diagnosis") }, "Find the first divergence"),
  }[verdict];
  return banner({ ...OUTCOMES[verdict], title, action }, h("p", reason));
}

/** The error, count and tolerance of the one result that decides the verdict. */
function parityFigures({ parity: { worst, outputs, state }, outputs: tensors }) {
  if (!worst) return [["Worst error", format.MISSING, "there was no result to compare"]];
  const output =
    worst.name && outputs.length + state.length > 1 && `in ${format.outputName(worst.name, tensors)}`;
  const trial = worst.trial && `on the input “${worst.trial}”`;
  const elements = worst.elements === null ? "elements" : `of ${format.plural(worst.elements, "element")}`;
  const allowed = worst.rtol !== null && `allowed: ${format.tolerance(worst).toLowerCase()}`;
  return [
    [
      "Worst error",
      format.number(worst.max_abs_error),
      lines(`${format.number(worst.max_rel_error)} relative`, output, trial),
    ],
    ["Outside tolerance", format.count(worst.mismatched), lines(elements, allowed)],
  ];
}

/** At a lower precision single elements differ as a matter of course, so whole outputs are judged. */
function budgetFigures({ relative_error: error, max_error: budget, dataset, precision, layers }) {
  const lowered = layers.filter((layer) => layer.precision !== "exact").length;
  return [
    [
      "Relative error",
      format.share(error),
      lines(
        dataset ? `the mean of ${format.plural(dataset.samples, "sample")}` : "on the given input",
        budget === null ? "no budget was set" : `the budget is ${format.share(budget)}`,
      ),
    ],
    ["Precision", precision, `${format.count(lowered)} of ${format.plural(layers.length, "layer")} lowered`],
  ];
}

const lines = (...texts) => texts.map((text) => text && h("p", text));

function headlineFigures(run) {
  const { timing, lowering } = run;
  const medians =
    timing.compiled_ms &&
    [timing.compiled_ms, timing.eager_ms].map(({ median }) => format.milliseconds(median));
  return stats(
    ...(run.relative_error === null ? parityFigures : budgetFigures)(run),
    [
      "Speed-up",
      timed(timing, format.ratio(timing.speedup)),
      medians ? `${medians[0]}, eager ${medians[1]}` : "timing was skipped",
    ],
    [
      "Compile time",
      format.seconds(timing.compile_s),
      lines(
        `${format.plural(lowering.kernels, "kernel")}${timing.cached ? ", from the cache" : ""}`,
        lowering.eager > 0 && `${format.plural(lowering.eager, "operation")} left to PyTorch`,
      ),
    ],
  );
}
