// One run: its heading and tabs. Each tab is a function from the run to its content.
import { json, request } from "../../api.js";
import { pageHeading, switcher } from "../../components/blocks.js";
import { untick } from "../../components/compare-picker.js";
import { attempt, deleteButton } from "../../components/dialog.js";
import { isActive } from "../../components/outcome.js";
import { timestamp } from "../../components/run-columns.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { navigate, refresh } from "../../router.js";
import { recall } from "../../session.js";
import { submitAgain } from "../../submit.js";
import { historyPage, runPage, runResource } from "../../urls.js";
import { diagnosisTab } from "./diagnosis.js";
import { irTab } from "./ir.js";
import { unfinishedRun } from "./progress.js";
import { reportTab } from "./report.js";

const TABS = {
  "": { label: "Report", content: reportTab },
  "/diagnosis": { label: "Diagnosis", content: diagnosisTab },
  "/ir": { label: "IR", content: irTab },
};

const FORMATS = { export: "torch.export", torchscript: "TorchScript", fx: "FX" };

export async function runView({ id, tab = "", query, signal }) {
  const run = await json(runResource(id), { signal });
  if (run.status !== "done")
    return { title: run.name, content: [heading(run, signal), unfinishedRun(run, signal)] };
  const links = Object.entries(TABS).map(([part, { label }]) => ({
    label,
    href: runPage(id, part),
    current: part === tab,
  }));
  return {
    title: `${run.name} · ${TABS[tab].label}`,
    content: [
      heading(run, signal),
      switcher("tabs", "Parts of the run", links),
      await TABS[tab].content(run, { query, signal }),
    ],
  };
}

function heading(run, signal) {
  const details = [
    FORMATS[run.model.format],
    `${format.pipeline(run.options.pipeline)} pipeline`,
    `${format.precision(run)} precision`,
    run.timing && format.plural(run.timing.threads, "thread"),
  ];
  const subtitle = [details.filter(Boolean).map((detail) => `${detail} · `), timestamp(run.created_at)];
  return pageHeading(run.name, subtitle, isActive(run) ? cancelButton(run, signal) : actions(run, signal));
}

function cancelButton(run, signal) {
  const onclick = attempt("The run could not be cancelled", async () => {
    await request(runResource(run.id, "/cancel"), { method: "POST" });
    if (!signal.aborted) await refresh();
  });
  return h("button", { onclick }, "Cancel");
}

function actions(run, signal) {
  const again = attempt("The run could not be started", async () =>
    navigate(runPage((await submitAgain(run, { signal })).id)),
  );
  const consequence = `The report, outputs and IR of ${run.name} are removed for good.`;
  const next = () => (untick(run.id), recall("list") ?? "/");
  return [
    h("a.button", { href: historyPage(run.name) }, "Model history"),
    h("button", { onclick: again }, "Run again"),
    deleteButton({ noun: "run", consequence, resource: runResource(run.id), next, signal }),
  ];
}
