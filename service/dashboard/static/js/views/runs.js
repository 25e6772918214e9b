// The list of runs. Its search, filter, order and page are the address's query, named as the API names them.
import { json } from "../api.js";
import { empty, pageHeading } from "../components/blocks.js";
import { comparePicker } from "../components/compare-picker.js";
import { download } from "../components/download.js";
import { examplesCard } from "../components/examples.js";
import { exportGuide } from "../components/export-guide.js";
import { select } from "../components/fields.js";
import { icon } from "../components/icon.js";
import { OUTCOMES } from "../components/outcome.js";
import { COLUMNS, runLink, timestamp } from "../components/run-columns.js";
import { table } from "../components/table.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { watch } from "../live.js";
import { keepingPlace, refresh, replaceAddress } from "../router.js";
import { remember } from "../session.js";
import { url } from "../urls.js";

const TYPING_PAUSE_MS = 150;
const REFRESH_MS = 2000;
const VERDICTS = ["pass", "fail", "inconclusive"];
const STATUSES = ["failed", "running", "queued", "cancelled"];

// A cursor only leads forward, so the way back is remembered here.
const cursorBefore = new Map();

const newRunButton = () => h("a.button.primary", { href: "/new" }, icon("upload"), "Upload a model");

export async function runsView({ query, signal }) {
  const { q, verdict, status, sort, order, limit, cursor } = query;
  let state = { q, verdict, status, sort, order, limit, cursor };
  const first = await json(url("/v1/runs", state), { signal });
  if (!first.runs.length && !(q || verdict || status || cursor)) return welcome(first, signal);

  const picker = comparePicker();
  const results = h("div.stack");
  const exports = h("div.row");
  let watching = new AbortController();

  function show(page) {
    const link = (type) => url("/v1/runs/export", { ...state, cursor: null, limit: null, format: type });
    fill(
      exports,
      ["csv", "json"].map((type) => download(type.toUpperCase(), link(type), `runs.${type}`)),
    );
    fill(results, page.runs.length ? [runsTable(page.runs, state, picker), pager(page, state)] : noMatch());
    results.ariaBusy = null;
  }

  function follow(timing) {
    remember("list", url("/", state));
    watching.abort();
    watching = new AbortController();
    const settings = { ms: REFRESH_MS, signal: AbortSignal.any([signal, watching.signal]), ...timing };
    watch(url("/v1/runs", state), settings, (page) => keepingPlace(() => show(page)));
  }

  function change(filter, pause) {
    state = { ...state, ...filter, cursor: null };
    replaceAddress(url("/", state));
    results.ariaBusy = "true";
    follow({ firstMs: pause });
  }

  show(first);
  follow({ known: first });
  return {
    title: "Runs",
    content: [
      pageHeading("Runs", "Each model, compiled and checked against eager PyTorch.", newRunButton()),
      h("div.stack", h("div.row", filters(state, change), picker.button, exports), results, picker.list),
    ],
  };
}

function filters(state, change) {
  const search = (event) => change({ q: event.target.value }, TYPING_PAUSE_MS);
  const choose = ({ target: { value } }) =>
    change(VERDICTS.includes(value) ? { verdict: value, status: null } : { verdict: null, status: value }, 0);
  const outcomes = [
    ["", "Any verdict"],
    ...[...VERDICTS, ...STATUSES].map((name) => [name, OUTCOMES[name].label]),
  ];
  return [
    h("input", {
      type: "search",
      name: "q",
      value: state.q,
      maxlength: 300,
      placeholder: "Search by name",
      "aria-label": "Search by name",
      oninput: search,
    }),
    select(
      { name: "verdict", "aria-label": "Verdict", onchange: choose },
      outcomes,
      state.verdict ?? state.status,
    ),
  ];
}

function runsTable(runs, state, picker) {
  function sortable(sort, column, firstOrder = "desc") {
    const current = (state.sort ?? "created") === sort && (state.order ?? "desc");
    const order = current ? { asc: "desc", desc: "asc" }[current] : firstOrder;
    const arrow = current && icon(current === "asc" ? "up" : "down");
    const title = h("a", { href: url("/", { ...state, sort, order, cursor: null }) }, column.title, arrow);
    return { ...column, title, sorted: current && `${current}ending` };
  }
  const name = (run) => [runLink(run), run.error && h("p.muted.small.clipped", run.error)];
  const columns = [
    picker.column,
    sortable("name", { title: "Name", kind: "wraps", cell: name }, "asc"),
    COLUMNS.verdict,
    sortable("max_abs_error", COLUMNS.error),
    sortable("speedup", COLUMNS.speedup),
    COLUMNS.latency,
    COLUMNS.precision,
    sortable("created", { title: "Date", kind: "number muted", cell: (run) => timestamp(run.created_at) }),
  ];
  return h("div.card.flush.run-list", table("Runs", columns, runs));
}

function pager({ runs, next }, state) {
  if (next) cursorBefore.set(next, state.cursor);
  const link = (label, cursor) =>
    h("a.button", { href: url("/", { ...state, cursor }), onclick: () => scrollTo(0, 0) }, label);
  const back =
    state.cursor &&
    link(cursorBefore.has(state.cursor) ? "Previous page" : "First page", cursorBefore.get(state.cursor));
  return h(
    "nav.heading",
    { "aria-label": "Pages" },
    h(
      "p.muted.small",
      { role: "status" },
      `${format.plural(runs.length, "run")}${next || back ? " on this page" : ""}`,
    ),
    h("div.row", back, next && link("Next page", next)),
  );
}

const noMatch = () =>
  empty("No run matches", "Try another name or verdict.", h("a.button", { href: "/" }, "Clear the filters"));

async function welcome(first, signal) {
  watch("/v1/runs", { known: first, ms: REFRESH_MS, signal }, refresh);
  const explanation =
    "A run compiles a PyTorch model to native code, compares every output element with eager PyTorch, and times both.";
  return {
    title: "Runs",
    content: [
      pageHeading("Runs"),
      empty("No runs yet", explanation, newRunButton()),
      h("div.columns.wide", exportGuide(), await examplesCard(signal)),
    ],
  };
}
