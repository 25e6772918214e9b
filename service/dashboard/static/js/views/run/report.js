// The report of a finished run: the verdict and headline figures, then the evidence.
import { banner, notes, stats } from "../../components/blocks.js";
import { OUTCOMES } from "../../components/outcome.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runPage } from "../../urls.js";
import { paritySection } from "./parity.js";
import { reproduceSection } from "./reproduce.js";
import { speedSection } from "./speed.js";

const HEADLINES = {
  pass: "Pass: the compiled model matches eager",
  fail: "Fail: the compiled model differs from eager",
  inconclusive: "Inconclusive: parity could not be judged",
};

export const reportTab = (run, { query }) => [
  verdictBanner(run),
  headlineFigures(run),
  notes(run.notes),
  paritySection(run, query.output),
  speedSection(run),
  reproduceSection(run),
];

function verdictBanner({ id, parity: { verdict, reason } }) {
  const action =
    verdict === "fail" &&
    h("a.button.primary", { href: runPage(id, "/diagnosis") }, "Find the first divergence");
  return banner({ ...OUTCOMES[verdict], title: HEADLINES[verdict], action }, h("p", reason));
}

function headlineFigures({ parity, timing, lowering }) {
  const total = (figure) =>
    [...parity.outputs, ...parity.state].reduce((sum, output) => sum + output[figure], 0);
  const medians =
    timing.compiled_ms &&
    [timing.compiled_ms, timing.eager_ms].map(({ median }) => format.milliseconds(median));
  return stats(
    ["Worst error", format.number(parity.max_abs_error), `${format.number(parity.max_rel_error)} relative`],
    [
      "Outside tolerance",
      format.count(total("mismatched")),
      `of ${format.plural(total("elements"), "element")}`,
    ],
    [
      "Speed-up",
      format.ratio(timing.speedup),
      medians ? `${medians[0]}, eager ${medians[1]}` : "timing was skipped",
    ],
    [
      "Compile time",
      format.seconds(timing.compile_s),
      `${format.plural(lowering.kernels, "kernel")}${timing.cached ? ", from the cache" : ""}`,
    ],
  );
}
