import { svg } from "../dom.js";
import * as format from "../format.js";
import { chart } from "./chart.js";
import { dash, key, label, rule, series, square, xAxis, yAxis } from "./marks.js";
import { linear, logarithmic } from "./scales.js";

/** One rectangle for each bin that holds anything, with its range and the middle of its top. */
export function bins({ edges, counts }, x, y, baseline) {
  return counts.flatMap((count, index) => {
    if (!count) return [];
    const [low, high] = edges.slice(index, index + 2);
    const [left, top] = [x(low), Math.min(y(count), baseline - 1)];
    const width = x(high) - left;
    const bar = svg("rect.solid", { x: left, y: top, width: Math.max(width - 1, 2), height: baseline - top });
    return { low, high, count, bar, x: left + width / 2, y: top };
  });
}

const NARROW_RATIO = 30;

/** Both axes are logarithmic, so one wrong element among millions still shows. Close samples get a linear one. */
export function errorHistogram(histogram, atol, wording = {}) {
  const { noun = "element", axis = "|compiled − eager|", limit = "Smallest tolerance" } = wording;
  const { shown = (value) => format.number(value, 2) } = wording;
  const { edges, counts } = histogram;
  const counted = format.sentence(`${noun}s`);
  const legend = [
    key("data", square, `${counted} that differ`),
    atol > 0 && key("guide", dash, limit),
  ];
  const marked = atol > 0 ? [atol] : [];
  return chart({ name: `Histogram of errors by ${noun}`, legend }, (box) => {
    const [low, high] = [Math.min(edges[0], ...marked), Math.max(edges.at(-1), ...marked)];
    const across = [box.left, box.right];
    const isNarrow = noun === "sample" && high < NARROW_RATIO * low;
    const x = isNarrow ? linear([0, 1.05 * high], across) : logarithmic([low, high], across);
    // The axis starts above the baseline, so that a count of one has a bar.
    const y = logarithmic([1, Math.max(...counts)], [box.bottom - 14, box.top]);
    const drawn = bins(histogram, x, y, box.bottom);
    const upright = (at) => rule("dashed", x(at), box.top, x(at), box.bottom);
    return {
      marks: [
        yAxis(box, y, format.compact, counted),
        series(
          "data",
          drawn.map(({ bar }) => bar),
        ),
        series("guide", marked.map(upright)),
        xAxis(box, x, shown, axis, 56),
      ],
      points: drawn.map((bin) => ({
        ...bin,
        tip: `${format.plural(bin.count, noun)}\noff by ${shown(bin.low)} to ${shown(bin.high)}`,
      })),
    };
  });
}

/** One labelled row for each `{name, kind, latency}`, on a shared time axis. */
export function latencyHistograms(sides) {
  const ROW_PX = 84;
  const ends = sides.flatMap(({ latency }) => [latency.p95, ...latency.histogram.edges]);
  const frame = {
    name: "Latency distributions",
    height: sides.length * ROW_PX + 48,
    margin: { left: 14, right: 24 },
  };
  return chart(frame, (box) => {
    const x = linear([0, Math.max(...ends)], [box.left, box.right]);
    const rows = sides.map(({ name, kind, latency }, index) => {
      const baseline = box.top + (index + 1) * ROW_PX;
      const y = linear([0, Math.max(...latency.histogram.counts, 1)], [baseline, baseline - ROW_PX + 30]);
      const drawn = bins(latency.histogram, x, y, baseline);
      const [median, p05, p95] = [latency.median, latency.p05, latency.p95].map(format.milliseconds);
      const marks = [
        label(box.right, baseline - ROW_PX + 20, `median ${median} · 90% in ${p05} to ${p95}`, "end"),
        series(
          "guide",
          rule("dashed", x(latency.median), baseline - ROW_PX + 26, x(latency.median), baseline),
        ),
        series(
          kind,
          label(box.left, baseline - ROW_PX + 20, name, "start", "callout"),
          drawn.map(({ bar }) => bar),
        ),
        rule("axis", box.left, baseline, box.right, baseline),
      ];
      const tip = (bin) =>
        `${name}: ${format.plural(bin.count, "call")}\n${[bin.low, bin.high].map(format.milliseconds).join(" to ")}`;
      return { marks, points: drawn.map((bin) => ({ ...bin, tip: tip(bin) })) };
    });
    return {
      marks: [rows.map((row) => row.marks), xAxis(box, x, format.milliseconds, "Time of one call")],
      points: rows.flatMap((row) => row.points),
    };
  });
}
