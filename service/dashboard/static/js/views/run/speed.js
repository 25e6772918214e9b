// Latency beside eager's, where compile time went, and where run time goes.
import { noChart } from "../../charts/chart.js";
import { latencyHistograms } from "../../charts/histogram.js";
import { meter } from "../../charts/marks.js";
import { card, notes, section } from "../../components/blocks.js";
import { table } from "../../components/table.js";
import { OVERLAP } from "../../components/timing.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";

const SLOWEST_STAGES = 7;

export function speedSection({ timing, lowering, profile, fallback }) {
  return section(
    "Speed",
    h("div.columns.wide", latencyCard(timing), compileCard(timing, lowering)),
    fallback.length > 0 && fallbackCard(fallback),
    profileCard(profile, timing),
  );
}

function latencyCard({ compiled_ms, eager_ms, samples, threads, cpu, overlapped }) {
  if (!compiled_ms)
    return card(
      { title: "Latency" },
      noChart("Timing was skipped. A new run measures it, unless Seconds of timing is 0."),
    );
  const caption = `${format.plural(samples, "call")} a side, in turns, on ${format.plural(threads, "thread")}${cpu && ` of ${cpu}`}.`;
  const sides = [
    { name: "Compiled", kind: "compiled", latency: compiled_ms },
    { name: "Eager", kind: "eager", latency: eager_ms },
  ];
  return card({ title: "Latency", caption }, overlapped && notes([OVERLAP]), latencyHistograms(sides));
}

function compileCard({ compile_stages: stages }, { tosa, direct, plain_loops }) {
  const ranked = stages.toSorted((a, b) => b.seconds - a.seconds);
  const quick = ranked.slice(SLOWEST_STAGES);
  const row = ({ stage, seconds }) => [
    h("span", stage),
    meter("data", seconds / ranked[0].seconds),
    h("span.number", format.seconds(seconds)),
  ];
  const caption = `${format.plural(tosa, "operation")} through TOSA, ${direct} directly to Linalg; ${format.plural(plain_loops, "kernel")} in plain loops.`;
  const bars = (isQuick) =>
    h("div.bars", stages.filter((stage) => quick.includes(stage) === isQuick).map(row));
  const total = format.seconds(quick.reduce((sum, stage) => sum + stage.seconds, 0));
  const rest = h(
    "details.small",
    h("summary.muted", `${format.plural(quick.length, "quicker stage")}, ${total} in all`),
    bars(true),
  );
  return card({ title: "Compile time by stage", caption }, bars(false), quick.length > 0 && rest);
}

function fallbackCard(operations) {
  const columns = [
    { title: "Operation", kind: "mono wraps", cell: ({ op }) => op },
    { title: "Where", kind: "wraps muted", cell: ({ source, module, node }) => source || module || node },
    { title: "Why", kind: "prose", cell: ({ reason }) => reason },
    { title: "Time", kind: "number", cell: ({ ms }) => format.milliseconds(ms) },
    { title: "Share", kind: "number", cell: ({ share_of_time }) => format.percent(share_of_time) },
  ];
  const caption = "These could not be compiled. Their time is part of the compiled model's.";
  return h(
    "div.dense.bounded",
    card({ title: "Run in PyTorch", caption }, table("Run in PyTorch", columns, operations)),
  );
}

function profileCard(profile, { overlapped }) {
  if (!profile)
    return card({
      title: "Kernel profile",
      caption: "None: only a timed run on the tuned pipeline is profiled.",
    });
  const kernels = profile.kernels.toSorted((a, b) => b.ms - a.ms);
  const layers = (kernel) =>
    [...new Set(kernel.layers.map((layer) => layer.module || layer.node))].join(", ");
  const sources = (kernel) => kernel.layers.map((layer) => `${layer.op} ${layer.source}`).join("\n");
  const columns = [
    { title: "Kernel", kind: "mono nowrap", cell: (kernel) => kernel.name },
    {
      title: "Layers",
      kind: "prose muted",
      cell: (kernel) => h("span.clipped", { title: sources(kernel) }, layers(kernel)),
    },
    { title: "Time", kind: "number", cell: (kernel) => format.milliseconds(kernel.ms) },
    { title: "Share", kind: "number", cell: (kernel) => format.percent(kernel.share_of_time) },
    {
      title: h("span.unseen", "Share as a bar"),
      kind: "optional",
      cell: (kernel) => meter("compiled", kernel.ms / kernels[0].ms),
    },
    { title: "GFLOP/s", kind: "number", cell: (kernel) => format.number(kernel.gflops) },
    { title: "GB/s", kind: "number", cell: (kernel) => format.number(kernel.gigabytes_per_second) },
    {
      title: "Of peak",
      kind: "number",
      cell: (kernel) => [
        kernel.warning && h("strong.danger", { title: kernel.warning }, "Slow: "),
        format.percent(kernel.share_of_peak),
        h("span.muted", ` ${kernel.bound}`),
      ],
    },
  ];
  const peaks = `${format.number(profile.peak_gflops)} GFLOP/s and ${format.number(profile.peak_gigabytes_per_second)} GB/s`;
  const caption = `${format.plural(kernels.length, "kernel")}, the slowest first. This machine peaks at ${peaks}.`;
  return h(
    "div.dense.bounded",
    card(
      { title: "Kernel profile", caption },
      overlapped && notes([OVERLAP]),
      table("Kernel profile", columns, kernels),
    ),
  );
}
