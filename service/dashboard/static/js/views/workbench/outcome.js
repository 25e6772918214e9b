// How a lowering ended: its verdict, notes, the offered repair, and the outputs.
import { text } from "../../api.js";
import { banner, card, facts, notes } from "../../components/blocks.js";
import { attempt } from "../../components/dialog.js";
import { download } from "../../components/download.js";
import { snippet } from "../../components/snippet.js";
import { table } from "../../components/table.js";
import { timed } from "../../components/timing.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { resource } from "./urls.js";

const FIRST_VALUES = 12;

export function outcome(lowering, form) {
  return h(
    "div.stack",
    verdict(lowering, form),
    lowering.outputs && outputsCard(lowering),
    lowering.suggested_pipeline && repairCard(lowering.suggested_pipeline, form),
    notes(lowering.notes),
    lowering.leftovers.length > 0 && leftoversCard(lowering.leftovers),
  );
}

function verdict(report, form) {
  const { id, failure, leftovers, parity, outputs, options, extras, lowering } = report;
  const resume = attempt("The IR could not be fetched", async () =>
    form.resume(await text(resource(id, "/resumable")), report),
  );
  const action =
    extras.includes("resumable") && h("button", { type: "button", onclick: resume }, "Edit and resume");
  const say = (tone, title, detail) =>
    banner(
      { tone, symbol: { pass: "pass", fail: "fail" }[tone] ?? "note", title, role: "status", action },
      h("p.lines", detail),
    );
  if (failure) return say("fail", "The pipeline failed", failure);
  if (leftovers.length)
    return say("unsure", "The pipeline did not reach LLVM", "Some operations were never lowered.");
  if (parity && parity.verdict !== "pass")
    return say("fail", "The outputs are wrong", "They differ from the reference pipeline's.");
  if (outputs)
    return say(
      "pass",
      "It ran",
      parity
        ? "The outputs agree with the reference pipeline's."
        : `${format.plural(lowering.kernels, "kernel")}.`,
    );
  if (options.to && options.to !== "llvm")
    return say("neutral", `Stopped at ${options.to}`, "Edit the IR, then lower it again.");
  return say(
    "pass",
    "It reached LLVM",
    lowering ? "Give inputs to run it." : "It cannot be run: the notes say why.",
  );
}

function repairCard(pipeline, form) {
  return card(
    { title: "A pipeline that works", caption: "It was tried on this source.", level: "h2" },
    snippet("Suggested pipeline", pipeline),
    h(
      "div.row",
      h("button.primary", { type: "button", onclick: () => form.lower(pipeline) }, "Apply this repair"),
    ),
  );
}

function leftoversCard(leftovers) {
  const columns = [
    { title: "Operation", cell: ({ op }) => h("code", op) },
    { title: "Count", kind: "number", cell: ({ count }) => format.count(count) },
    { title: "Where", kind: "wraps", cell: ({ locations }) => locations.join("; ") },
    { title: "Lowered by", cell: ({ lowered_by: pass }) => (pass ? h("code", pass) : "No known pass") },
  ];
  return h("div.card.flush", table("Operations left", columns, leftovers));
}

function outputsCard({ id, outputs, parity, timing }) {
  const values = ({ data, dtype }) =>
    data
      ? data
          .slice(0, FIRST_VALUES)
          .map((value) => format.element(value, dtype))
          .join(", ") + (data.length > FIRST_VALUES ? ", …" : "")
      : "Too many to show: download them.";
  const output = (each, index) => [
    each.name,
    [
      h("span.muted", `${each.dtype} ${format.shape(each.shape)} `),
      h("code", values(each)),
      parity &&
        h(
          "p.muted.small",
          `Largest difference from reference: ${format.number(parity.outputs[index].max_abs_error)}`,
        ),
    ],
  ];
  const median = (latency) => latency && timed(timing, `${format.milliseconds(latency.median)} a call`);
  const kind = outputs.some(({ dtype }) => dtype === "bfloat16") ? "safetensors" : "npz";
  return h(
    "section",
    { "aria-label": "Outputs" },
    card(
      { title: "Outputs", level: "h2" },
      facts(
        ...outputs.map(output),
        ["Time", median(timing?.compiled_ms)],
        ["Reference", median(timing?.reference_ms)],
      ),
      h("div.row", download("Download", resource(id, `/outputs?format=${kind}`), `outputs.${kind}`)),
    ),
  );
}
