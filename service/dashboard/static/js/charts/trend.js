import * as format from "../format.js";
import { navigate } from "../router.js";
import { runPage } from "../urls.js";
import { chart, noChart } from "./chart.js";
import { cross, dash, disc, key, line, rule, series, triangle, xAxis, yAxis } from "./marks.js";
import { errorScale, linear } from "./scales.js";

/** One figure of `runs`, oldest first and evenly spaced, with a flag over each run in `regressions`. */
function trend({ name, kind, figure, spell, scale, guide }, runs, regressions) {
  const measured = runs.filter((run) => run[figure] !== null);
  if (!measured.length) return noChart("No run has this figure yet.");
  const legend = [
    key(kind, disc, "A run"),
    measured.some((run) => run.verdict === "fail") && key("fail", cross, "Fails parity"),
    measured.some((run) => regressions.has(run.id)) && key("fail", triangle, "Regression"),
    guide && key("guide", dash, guide.label),
  ];
  return chart({ name: `${name} over time`, height: 240, margin: { top: 24, right: 34 }, legend }, (box) => {
    const x = linear([-0.5, measured.length - 0.5], [box.left, box.right], { whole: true });
    const y = scale(
      measured.map((run) => run[figure]),
      [box.bottom, box.top],
    );
    const points = measured.map((run, index) => ({
      run,
      x: x(index),
      y: y(run[figure]),
      tip: [format.date(run.created_at), `${name} ${spell(run[figure])}`, regressions.get(run.id)?.text]
        .filter(Boolean)
        .join("\n"),
      open: () => navigate(runPage(run.id)),
    }));
    return {
      marks: [
        yAxis(box, y, format.number, name),
        xAxis(box, x, (index) => format.date(measured[index].created_at), "Runs, oldest first", 130),
        guide && series("guide", rule("dashed", box.left, y(guide.value), box.right, y(guide.value))),
        series(kind, line("stroke", points)),
        points.map(({ run, x, y }) => [
          run.verdict === "fail" ? series("fail", cross(x, y)) : series(kind, disc(x, y)),
          regressions.has(run.id) && series("fail", triangle(x, y - 15)),
        ]),
      ],
      points,
    };
  });
}

export const errorTrend = (runs, regressions) =>
  trend(
    { name: "Worst error", kind: "data", figure: "max_abs_error", spell: format.number, scale: errorScale },
    runs,
    regressions,
  );

export function speedTrend(runs, regressions) {
  const scale = (values, range) => linear([0, 1.1 * Math.max(1, ...values)], range);
  const guide = { value: 1, label: "Eager's speed" };
  return trend(
    { name: "Speed-up", kind: "compiled", figure: "speedup", spell: format.ratio, scale, guide },
    runs,
    regressions,
  );
}
