import * as format from "../format.js";
import { chart } from "./chart.js";
import { cross, dash, disc, halo, key, label, rule, series, xAxis, yAxis } from "./marks.js";
import { errorScale, extent, linear, padded } from "./scales.js";

/** The builds that a search tried. The best are to the right, and under the budget's line. */
export function candidatesChart(candidates, budget) {
  const legend = [
    key("data", disc, "Within the budget"),
    candidates.some((each) => !each.within_budget) && key("fail", cross, "Over it, with the margin"),
    key("compiled", halo, "Chosen"),
    key("guide", dash, "Budget"),
  ];
  // An exact build's error is rounding, which would stretch the axis over many empty decades.
  const errorOf = (each) => (each.name === "exact" ? 0 : each.error);
  return chart({ name: "Speed against error of the candidates", height: 260, legend }, (box) => {
    const x = linear(padded(extent(candidates.map((each) => each.speedup)), 0.12), [box.left, box.right]);
    const y = errorScale([budget, ...candidates.map(errorOf)], [box.bottom, box.top + 8]);
    const points = candidates
      .map((each) => ({
        ...each,
        x: x(each.speedup),
        y: y(errorOf(each)),
        tip: `${each.name}: ${format.ratio(each.speedup)} the exact build's speed\nerror ${format.share(each.error)}, ${format.share(each.bound)} with the margin`,
      }))
      .sort((a, b) => a.x - b.x);
    const drawn = (wanted, shape) => points.filter(wanted).map((point) => shape(point.x, point.y, point));
    return {
      marks: [
        yAxis(box, y, format.share, "Mean relative error"),
        xAxis(box, x, format.ratio, "Speed, against the exact build"),
        series("guide", rule("dashed", box.left, y(budget), box.right, y(budget))),
        series(
          "data",
          drawn((point) => point.within_budget, disc),
        ),
        series(
          "fail",
          drawn((point) => !point.within_budget, cross),
        ),
        series(
          "compiled",
          drawn((point) => point.chosen, halo),
        ),
        names(points, y(budget)),
      ],
      points,
    };
  });
}

const NAME_WIDTH_PX = 64;
const NAME_HEIGHT_PX = 14;

/** The chosen one's name, and each other one that does not run into a name already placed, off the budget's line. */
function names(points, budgetY) {
  const placed = [];
  for (const point of points.toSorted((a, b) => b.chosen - a.chosen)) {
    const isNear = ({ x, y }) => Math.abs(x - point.x) < NAME_WIDTH_PX && Math.abs(y - point.y) < NAME_HEIGHT_PX;
    if (!placed.some(isNear)) placed.push(point);
  }
  return placed.map(({ x, y, name }) => label(x, Math.abs(y - 15 - budgetY) < 8 ? y + 20 : y - 11, name));
}
