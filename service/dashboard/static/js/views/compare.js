// Any two runs side by side: `?a=ID&b=ID`.
import { json } from "../api.js";
import { noChart } from "../charts/chart.js";
import { latencyHistograms } from "../charts/histogram.js";
import { card, empty, notes, pageHeading } from "../components/blocks.js";
import { untick } from "../components/compare-picker.js";
import { field, select } from "../components/fields.js";
import { runBadge } from "../components/outcome.js";
import { runLink } from "../components/run-columns.js";
import { table } from "../components/table.js";
import { OVERLAP, timed } from "../components/timing.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { navigate } from "../router.js";
import { comparePage, runResource } from "../urls.js";

const signature = (tensors) =>
  tensors?.map(({ dtype, shape }) => `${dtype} ${format.shape(shape)}`).join(", ");

/** `[label, read, spell, isTime]`. A row with `spell` is a figure, whose change is a ratio. */
const ROWS = [
  ["Reason", (run) => run.parity?.reason ?? run.error],
  ["Worst error", (run) => run.parity?.worst?.max_abs_error, format.number],
  ["Worst relative error", (run) => run.parity?.worst?.max_rel_error, format.number],
  ["Tolerance", (run) => run.parity?.worst && format.tolerance(run.parity.worst)],
  ["Speed-up", (run) => run.timing?.speedup, format.ratio, true],
  ["Compiled median", (run) => run.timing?.compiled_ms?.median, format.milliseconds, true],
  ["Eager median", (run) => run.timing?.eager_ms?.median, format.milliseconds, true],
  ["Compile time", (run) => run.timing?.compile_s, format.seconds],
  ["Kernels", (run) => run.lowering?.kernels, format.count],
  ["Pipeline", (run) => run.options.pipeline ?? "tuned"],
  ["Precision", format.precision],
  ["Relative error", (run) => format.share(run.relative_error)],
  ["Threads", (run) => run.timing?.threads],
  ["CPU", (run) => run.timing?.cpu],
  ["Model SHA-256", (run) => run.model.id.slice(0, 16)],
  ["Inputs", (run) => signature(run.inputs)],
  ["Outputs", (run) => signature(run.outputs)],
];

export async function compareView({ query, signal }) {
  const deleted = [];
  async function load(name) {
    try {
      return query[name] && (await json(runResource(query[name]), { signal }));
    } catch (error) {
      if (error.status !== 404) throw error;
      untick(query[name]);
      deleted.push(`Run ${name.toUpperCase()} is no longer stored. Choose another.`);
    }
  }
  const [a, b, recent] = await Promise.all([load("a"), load("b"), json("/v1/runs?limit=100", { signal })]);
  const choices = new Map(
    [...recent.runs, a, b]
      .filter(Boolean)
      .map((run) => [run.id, `${run.name} · ${format.date(run.created_at, { precise: true })}`]),
  );
  const onchange = () => navigate(comparePage(...pickers.map((picker) => picker.value)));
  const pickers = ["a", "b"].map((name) =>
    select({ name, onchange }, [["", "Choose a run"], ...choices], query[name]),
  );
  const prompt = empty(
    "Choose two runs",
    "Pick recent ones above, or tick any two in the list of runs and press Compare.",
  );
  return {
    title: "Compare runs",
    content: [
      pageHeading("Compare runs"),
      h("div.columns", field("Run A", pickers[0]), field("Run B", pickers[1])),
      notes(deleted),
      a && b
        ? [
            h("div.card.flush.comparison", figures(a, b)),
            h("div.columns.wide", latencies(a, b), outputs(a, b)),
          ]
        : prompt,
    ],
  };
}

function change(before, after, isFigure) {
  if (before === after) return h("span.muted", "same");
  if (!isFigure || !before || !after) return "differs";
  return after > before
    ? `↑ ${format.number(after / before)}× higher`
    : `↓ ${format.number(before / after)}× lower`;
}

function sideBySide(name, [titleA, titleB], rows) {
  const column = (title, index, kind) => ({ title, kind, cell: (row) => row[index] });
  return table(
    name,
    [
      column(name, 0, "muted"),
      column(titleA, 1, "wraps"),
      column(titleB, 2, "wraps"),
      column("B against A", 3, "nowrap optional"),
    ],
    rows,
  );
}

function pair(a, b, [label, read, spell, isTime]) {
  const show = (run) => timed(isTime && run.timing, spell ? spell(read(run)) : read(run) || format.MISSING);
  const unreliable = isTime && (a.timing?.overlapped || b.timing?.overlapped);
  return [label, show(a), show(b), unreliable ? "not comparable" : change(read(a), read(b), Boolean(spell))];
}

function figures(a, b) {
  const badges = [a, b].map(runBadge);
  const verdict = ["Verdict", ...badges, change(...badges.map((badge) => badge.textContent))];
  const titles = [runLink(a, `A: ${a.name}`), runLink(b, `B: ${b.name}`)];
  return sideBySide("Figure", titles, [verdict, ...ROWS.map((row) => pair(a, b, row))]);
}

function latencies(a, b) {
  const sides = [
    { name: "A", kind: "data", latency: a.timing?.compiled_ms },
    { name: "B", kind: "compiled", latency: b.timing?.compiled_ms },
  ].filter((side) => side.latency);
  const caption = [a, b].some((run) => run.timing?.overlapped) && OVERLAP;
  return card(
    { title: "Compiled latency", caption, level: "h2" },
    sides.length ? latencyHistograms(sides) : noChart("Neither run was timed."),
  );
}

function outputs(a, b) {
  const judged = (run) => run.parity?.outputs ?? [];
  const names = new Set([...judged(a), ...judged(b)].map((output) => output.name));
  const tensors = [a, b].flatMap((run) => run.outputs ?? []);
  const errorOf = (name) => (run) => judged(run).find((output) => output.name === name)?.max_abs_error;
  const rows = [...names].map((name) =>
    pair(a, b, [format.outputName(name, tensors), errorOf(name), format.number]),
  );
  return card(
    { title: "Worst error by output", level: "h2" },
    rows.length ? sideBySide("Output", ["A", "B"], rows) : noChart("Neither run has outputs."),
  );
}
