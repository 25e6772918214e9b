// Any two runs side by side: `?a=ID&b=ID`.
import { json } from "../api.js";
import { noChart } from "../charts/chart.js";
import { latencyHistograms } from "../charts/histogram.js";
import { card, empty, pageHeading } from "../components/blocks.js";
import { field, select } from "../components/fields.js";
import { runBadge } from "../components/outcome.js";
import { runLink } from "../components/run-columns.js";
import { table } from "../components/table.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { navigate } from "../router.js";
import { comparePage, runResource } from "../urls.js";

const signature = (tensors) =>
  tensors?.map(({ dtype, shape }) => `${dtype} ${format.shape(shape)}`).join(", ");

/** `[label, read, spell]`. A row with `spell` is a figure, whose change is a ratio. */
const ROWS = [
  ["Reason", (run) => run.parity?.reason ?? run.error],
  ["Worst error", (run) => run.parity?.max_abs_error, format.number],
  ["Worst relative error", (run) => run.parity?.max_rel_error, format.number],
  ["Speed-up", (run) => run.timing?.speedup, format.ratio],
  ["Compiled median", (run) => run.timing?.compiled_ms?.median, format.milliseconds],
  ["Eager median", (run) => run.timing?.eager_ms?.median, format.milliseconds],
  ["Compile time", (run) => run.timing?.compile_s, format.seconds],
  ["Kernels", (run) => run.lowering?.kernels, format.count],
  ["Pipeline", (run) => run.options.pipeline ?? "tuned"],
  ["Threads", (run) => run.timing?.threads],
  ["CPU", (run) => run.timing?.cpu],
  ["Model SHA-256", (run) => run.model.id.slice(0, 16)],
  ["Inputs", (run) => signature(run.inputs)],
  ["Outputs", (run) => signature(run.outputs)],
];

export async function compareView({ query, signal }) {
  const load = (id) => (id ? json(runResource(id), { signal }) : null);
  const [a, b, recent] = await Promise.all([
    load(query.a),
    load(query.b),
    json("/v1/runs?limit=100", { signal }),
  ]);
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

function pair(a, b, [label, read, spell]) {
  const show = spell ?? ((value) => value || format.MISSING);
  return [label, show(read(a)), show(read(b)), change(read(a), read(b), Boolean(spell))];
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
  return card(
    { title: "Compiled latency", level: "h2" },
    sides.length ? latencyHistograms(sides) : noChart("Neither run was timed."),
  );
}

function outputs(a, b) {
  const judged = (run) => run.parity?.outputs ?? [];
  const names = new Set([...judged(a), ...judged(b)].map((output) => output.name));
  const errorOf = (name) => (run) => judged(run).find((output) => output.name === name)?.max_abs_error;
  const rows = [...names].map((name) => pair(a, b, [name, errorOf(name), format.number]));
  return card(
    { title: "Worst error by output", level: "h2" },
    rows.length ? sideBySide("Output", ["A", "B"], rows) : noChart("Neither run has outputs."),
  );
}
