// Parity over the samples of a dataset, for a run that had one.
import { noChart } from "../../charts/chart.js";
import { errorHistogram } from "../../charts/histogram.js";
import { card, section, stats } from "../../components/blocks.js";
import { download } from "../../components/download.js";
import { verdictBadge } from "../../components/outcome.js";
import { table } from "../../components/table.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runResource } from "../../urls.js";

export function datasetSection({ id, dataset, max_error: budget, relative_error: judged }) {
  if (!dataset) return null;
  const { samples, failed, inconclusive, relative_error: error, histogram } = dataset;
  const { top1_agreement: agreement, cosine_similarity: cosine } = dataset;
  const shown = judged === null ? format.number : format.share;
  const figures = [
    [
      "Samples",
      format.count(samples),
      `${format.count(failed)} fail, ${format.count(inconclusive)} inconclusive`,
    ],
    [
      "Mean relative error",
      shown(error.mean),
      `p99 ${shown(error.p99)} · max ${shown(error.max)}`,
    ],
    Number.isFinite(agreement) && ["Top-1 agreement", format.percent(agreement), "with eager"],
    cosine && [
      "Cosine similarity",
      format.number(cosine.mean, 6),
      `at least ${format.number(cosine.min, 6)}`,
    ],
  ];
  const inputs = ({ index }) =>
    download("Inputs", runResource(id, `/samples/${index}`), `sample-${index}.safetensors`);
  const columns = [
    { title: "Sample", kind: "wraps", cell: (sample) => sample.name },
    { title: "Verdict", cell: (sample) => verdictBadge(sample.verdict) },
    { title: "Relative error", kind: "number", cell: (sample) => shown(sample.relative_error) },
    { title: "Download", cell: inputs },
  ];
  const drawn = histogram.counts.length
    ? errorHistogram(histogram, budget, { noun: "sample", axis: "Relative error", limit: "Budget", shown })
    : noChart("Every sample equals eager's.");
  return section(
    "Dataset",
    stats(...figures.filter(Boolean)),
    h(
      "div.columns.wide",
      card({ title: "Relative error by sample" }, drawn),
      card({ title: "Worst samples" }, table("Worst samples", columns, dataset.worst)),
    ),
  );
}
