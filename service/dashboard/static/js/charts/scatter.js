import * as format from "../format.js";
import { chart } from "./chart.js";
import { cross, dash, dot, key, rule, series, xAxis, yAxis } from "./marks.js";
import { extent, linear, padded } from "./scales.js";

const tick = (value) => format.number(value, 5);

export function parityScatter({ eager, compiled, mismatched }, dtype) {
  const pairs = eager.map((value, index) => ({
    eager: value,
    compiled: compiled[index],
    wrong: mismatched[index],
  }));
  pairs.sort((a, b) => a.eager - b.eager);
  const domain = padded(extent([...eager, ...compiled]));
  const whole = !format.isFloat(dtype);
  const legend = [
    key("data", dot, "Within tolerance"),
    mismatched.includes(true) && key("fail", cross, "Outside"),
    key("guide", dash, "Equal"),
  ];
  return chart({ name: "Scatter of compiled against eager values", legend }, (box) => {
    const x = linear(domain, [box.left, box.right], { whole });
    const y = linear(domain, [box.bottom, box.top], { whole });
    const points = pairs.map((pair) => ({
      x: x(pair.eager),
      y: y(pair.compiled),
      wrong: pair.wrong,
      tip: `Eager ${format.number(pair.eager, 9)}\nCompiled ${format.number(pair.compiled, 9)}${pair.wrong ? "\nOutside the tolerance" : ""}`,
    }));
    const shapes = (wrong, shape) =>
      points.filter((point) => point.wrong === wrong).map((point) => shape(point.x, point.y));
    return {
      marks: [
        yAxis(box, y, tick, "Compiled"),
        xAxis(box, x, tick, "Eager", 50),
        series("guide", rule("dashed", box.left, box.bottom, box.right, box.top)),
        series("data", shapes(false, dot)),
        series("fail", shapes(true, cross)),
      ],
      points,
    };
  });
}
