// The served models, each with its latency and its live checks against eager. It keeps itself up to date.
import { json, request } from "../api.js";
import { banner, card, empty, facts, notes, pageHeading, stats } from "../components/blocks.js";
import { attempt, deleteButton } from "../components/dialog.js";
import { download } from "../components/download.js";
import { badge, verdictBadge } from "../components/outcome.js";
import { problem } from "../components/problem.js";
import { timestamp } from "../components/run-columns.js";
import { snippet } from "../components/snippet.js";
import { table } from "../components/table.js";
import { inferCommand, serveCommand } from "../curl.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { watch } from "../live.js";
import { keepingPlace, refresh } from "../router.js";
import { recall } from "../session.js";
import { modelPage, modelResource, runPage, servePage } from "../urls.js";

const REFRESH_MS = 2000;

const STATES = {
  ready: { label: "Ready", tone: "pass", symbol: "pass" },
  loading: { label: "Loading", tone: "neutral", symbol: "running" },
  asleep: { label: "Asleep", tone: "neutral", symbol: "waiting" },
  unloaded: { label: "Unloaded", tone: "neutral", symbol: "cancelled" },
  failed: { label: "Cannot load", tone: "fail", symbol: "warning" },
};

export async function modelsView({ signal }) {
  const content = await live("/v1/models", signal, ({ models }) => (models.length ? list(models) : none()));
  const heading = pageHeading(
    "Models",
    "Served over the Open Inference Protocol. Figures are since the server started.",
    h("a.button.primary", { href: servePage() }, "Serve a model"),
  );
  return { title: "Models", content: [heading, content] };
}

export async function modelView({ name, signal }) {
  const plain = decodeURIComponent(name);
  return {
    title: plain,
    content: await live(modelResource(plain), signal, (model) => details(model, signal)),
  };
}

/** What `draw` makes of a resource, drawn again whenever that changes. */
async function live(resource, signal, draw) {
  const known = await json(resource, { signal });
  const place = h("div.page", draw(known));
  watch(resource, { known, ms: REFRESH_MS, signal }, (found) => keepingPlace(() => fill(place, draw(found))));
  return place;
}

const none = () => [
  empty(
    "No models are served",
    "A model is served once it has passed parity. Triton's clients can then call it.",
  ),
  card(
    { title: "Or serve one from a terminal", level: "h2" },
    snippet("the command that serves a model", serveCommand()),
  ),
];

const checked = ({ passed, failed, inconclusive }) => passed + failed + inconclusive;
const latency = (model, figure) => format.milliseconds(model.traffic.latency_ms?.[figure]);

function checksBadge({ checks }) {
  if (!checks.rate) return h("span.muted", "Off");
  if (!checked(checks)) return h("span.muted", "None yet");
  const verdict = checks.failed ? "fail" : checks.passed ? "pass" : "inconclusive";
  const share = `${format.count(checks.failed || checks.passed || checks.inconclusive)} of ${format.count(checked(checks))}`;
  return [verdictBadge(verdict), " ", h("span.muted.small.optional", share)];
}

function list(models) {
  const columns = [
    { title: "Model", kind: "wraps", cell: ({ name }) => h("a.name", { href: modelPage(name) }, name) },
    { title: "State", kind: "nowrap", cell: ({ state }) => badge(STATES[state]) },
    { title: "Precision", kind: "nowrap", cell: ({ precision }) => precision },
    { title: "Live checks", kind: "nowrap", cell: checksBadge },
    { title: "Median", kind: "number", cell: (model) => latency(model, "median") },
    { title: "p99", kind: "number optional", cell: (model) => latency(model, "p99") },
    { title: "Requests", kind: "number optional", cell: ({ traffic }) => format.count(traffic.requests) },
    { title: "Errors", kind: "number optional", cell: ({ traffic }) => format.count(traffic.errors) },
    { title: "Memory", kind: "number optional", cell: memory },
    { title: "Version", kind: "number optional", cell: ({ version }) => version },
  ];
  return h("div.card.flush", table("Served models", columns, models));
}

const memory = ({ memory_mb: size }) => (size ? `${format.count(Math.round(size))} MB` : format.MISSING);

function details(model, signal) {
  const lastServed = recall("served");
  const { traffic, batching } = model;
  const subtitle = [
    `Version ${model.version} · ${model.precision} precision · ${format.plural(model.threads, "thread")} · `,
    timestamp(model.created_at),
  ];
  return [
    pageHeading([model.name, " ", badge(STATES[model.state])], subtitle, actions(model, signal)),
    lastServed?.run_id === model.run_id && notes(lastServed.notes),
    model.error && problem("The model cannot be loaded", model),
    finding(model.checks),
    stats(
      [
        "Median latency",
        latency(model, "median"),
        `p95 ${latency(model, "p95")} · p99 ${latency(model, "p99")}`,
      ],
      ["Requests", format.count(traffic.requests), format.plural(traffic.errors, "error")],
      [
        "Calls",
        format.count(traffic.calls),
        batching.enabled ? `of up to ${batching.max_batch_size} rows` : "not batched",
      ],
      ["Memory", memory(model), format.plural(traffic.restarts, "restart")],
    ),
    h("div.columns.wide", checksCard(model), tensorsCard(model)),
    card(
      { title: "Call it", caption: "Or point tritonclient at this server.", level: "h2" },
      snippet("the command that calls this model", inferCommand(model)),
    ),
  ];
}

function finding({ last_finding: last }) {
  if (!last) return null;
  const [tone, title] =
    last.verdict === "fail"
      ? ["fail", "A live answer differed from eager"]
      : ["unsure", "A live answer could not be judged"];
  return banner(
    { tone, symbol: tone, title },
    h("p.lines", last.reason),
    h("p.muted.small", timestamp(last.at)),
  );
}

function checksCard({ checks, max_error: budget, relative_error: ofRun }) {
  const title = { title: "Live checks", level: "h2" };
  if (!checks.rate)
    return card({
      ...title,
      caption:
        "Off. To have a share of its answers compared with eager's, press Replace and set Live checks.",
    });
  return card(
    {
      ...title,
      caption: `${format.percent(checks.rate)} of answers are compared with eager's, after they are sent.`,
    },
    facts(
      ["Passed", format.count(checks.passed)],
      ["Failed", format.count(checks.failed)],
      ["Inconclusive", format.count(checks.inconclusive)],
      ["Skipped", format.count(checks.skipped)],
      ["Largest error", format.number(checks.max_abs_error)],
      ["Mean relative error", checks.relative_error !== null && format.share(checks.relative_error)],
      ["In its run", ofRun !== null && format.share(ofRun)],
      ["Budget", budget !== null && format.share(budget)],
    ),
  );
}

function tensorsCard({ inputs, outputs, batching }) {
  const rows = [
    ...inputs.map((each) => ({ ...each, role: "Input" })),
    ...outputs.map((each) => ({ ...each, role: "Output" })),
  ];
  const columns = [
    { title: "Tensor", cell: ({ role }) => role },
    { title: "Name", kind: "mono wraps", cell: ({ name }) => name },
    { title: "Datatype", kind: "mono", cell: ({ datatype }) => datatype },
    { title: "Shape", kind: "mono nowrap", cell: ({ shape }) => format.shape(shape) },
  ];
  const caption = batching.enabled
    ? "Requests that arrive together share a call."
    : `Not batched. ${batching.reason}`;
  return card(
    { title: "Inputs and outputs", caption, level: "h2" },
    table("Inputs and outputs", columns, rows),
  );
}

function actions({ name, state, precision, run_id: run, run_stored: hasReport }, signal) {
  const verb = state === "unloaded" || state === "failed" ? "load" : "unload";
  const change = attempt(`The model could not be ${verb}ed`, async () => {
    await request(`/v2/repository/models/${encodeURIComponent(name)}/${verb}`, { method: "POST" });
    if (!signal.aborted) await refresh();
  });
  const consequence = `Requests to ${name} will be refused. Its runs stay.`;
  return [
    hasReport
      ? h("a.button", { href: runPage(run) }, "Parity report")
      : h("span.muted.small", "It passed parity in a run that has been deleted."),
    precision !== "exact" && download("Plan", `${modelResource(name)}/plan`, "plan.json"),
    h("a.button", { href: servePage({ name, run: hasReport ? run : null }) }, "Replace"),
    h("button", { onclick: change }, format.sentence(verb)),
    deleteButton({
      noun: "model",
      consequence,
      resource: modelResource(name),
      next: () => "/models",
      signal,
    }),
  ];
}
