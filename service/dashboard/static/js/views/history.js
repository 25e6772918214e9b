// One model's runs over time. A model is a name (`?name=`), so that retrained versions share a history,
// or one exact file (`?model_id=`).
import { json } from "../api.js";
import { errorTrend, speedTrend } from "../charts/trend.js";
import { card, empty, pageHeading, stats } from "../components/blocks.js";
import { comparePicker } from "../components/compare-picker.js";
import { badge, runBadge } from "../components/outcome.js";
import { COLUMNS, runLink, timestamp } from "../components/run-columns.js";
import { table } from "../components/table.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { findRegressions, isTimed } from "../regressions.js";
import { remember } from "../session.js";
import { comparePage, historyPage, url } from "../urls.js";

const RUNS_OF_ONE_MODEL = 200;
const RUNS_OF_ALL_MODELS = 500;

const regressionBadge = (label) => badge({ label, tone: "fail", symbol: "warning" });

export async function historyView({ query: { name, model_id }, signal }) {
  const one = Boolean(name || model_id);
  const limit = one ? RUNS_OF_ONE_MODEL : RUNS_OF_ALL_MODELS;
  const page = await json(url("/v1/runs", { name, model_id, limit }), { signal });
  if (one) remember("list", url("/history", { name, model_id }));
  if (page.runs.length) return one ? oneModel(page) : allModels(page);
  const explanation =
    "Run a model more than once under one name, and its parity and speed are drawn here over time.";
  const nothing = empty(
    one ? "This model has no runs" : "No history yet",
    explanation,
    h("a.button.primary", { href: "/new" }, "Upload a model"),
  );
  return { title: "History", content: [pageHeading("History"), nothing] };
}

function allModels({ runs, next }) {
  const models = [...Map.groupBy(runs, (run) => run.name).values()].map((own) => {
    const { parity, speed } = findRegressions(own.toReversed());
    return { ...own[0], count: own.length, regression: parity.get(own[0].id) ?? speed.get(own[0].id) };
  });
  const columns = [
    {
      title: "Model",
      kind: "wraps",
      cell: (model) => h("a.name", { href: historyPage(model.name) }, model.name),
    },
    { title: "Runs", kind: "number", cell: (model) => model.count },
    {
      title: "Latest",
      cell: (model) =>
        h("div.row", runBadge(model), model.regression && regressionBadge(model.regression.text)),
    },
    COLUMNS.error,
    COLUMNS.speedup,
    { title: "Last run", kind: "number muted optional", cell: (model) => timestamp(model.created_at) },
  ];
  const scope = next
    ? ` These are the models of the latest ${runs.length} runs; any run links to its own history.`
    : "";
  return {
    title: "History",
    content: [
      pageHeading(
        "History",
        `Choose a model to see its parity and speed over time.${scope}`,
        h("a.button", { href: "/compare" }, "Compare two runs"),
      ),
      h("div.card.flush", table("Models", columns, models)),
    ],
  };
}

function oneModel({ runs, next }) {
  const [latest] = runs;
  const inOrder = runs.toReversed();
  const { parity, speed } = findRegressions(inOrder);
  const regressionsOf = (run) => [parity.get(run.id), speed.get(run.id)].filter(Boolean);
  const picker = comparePicker();
  const changes = (run) =>
    h(
      "div.row",
      regressionsOf(run).map(({ text, since }) =>
        h("a", { href: comparePage(since.id, run.id) }, regressionBadge(text)),
      ),
    );
  const columns = [
    picker.column,
    {
      title: "Run",
      kind: "nowrap",
      cell: (run) => runLink(run, timestamp(run.created_at, { precise: true })),
    },
    COLUMNS.verdict,
    { title: "Regression", cell: changes },
    COLUMNS.error,
    COLUMNS.speedup,
    COLUMNS.latency,
    COLUMNS.precision,
    COLUMNS.setup,
    { title: "File", kind: "mono muted optional", cell: (run) => run.model.id.slice(0, 7) },
  ];
  const speedups = runs.filter(isTimed).map((run) => run.speedup);
  const overlapped = runs.filter((run) => run.overlapped).length;
  const leftOut = overlapped
    ? ` Left out: ${format.plural(overlapped, "timing")} that overlapped other work.`
    : "";
  return {
    title: `History of ${latest.name}`,
    content: [
      pageHeading(`History of ${latest.name}`, next && `The latest ${runs.length} runs.`, picker.button),
      stats(
        [
          "Passing",
          `${runs.filter((run) => run.verdict === "pass").length} of ${runs.length}`,
          `since ${format.date(inOrder[0].created_at)}`,
        ],
        [
          "Regressions",
          runs.filter((run) => regressionsOf(run).length).length,
          "against the last run with the same setup",
        ],
        [
          "Latest speed-up",
          format.ratio(speedups[0]),
          speedups.length > 0 && `best ${format.ratio(Math.max(...speedups))}`,
        ],
      ),
      h(
        "div.columns.wide",
        card(
          { title: "Parity", caption: "The worst absolute error. Lower is better.", level: "h2" },
          errorTrend(inOrder, parity),
        ),
        card(
          {
            title: "Speed",
            caption: `Eager's median time over the compiled one. Higher is better.${leftOut}`,
            level: "h2",
          },
          speedTrend(inOrder.filter(isTimed), speed),
        ),
      ),
      h("div.card.flush", table("Runs", columns, runs)),
      picker.list,
    ],
  };
}
