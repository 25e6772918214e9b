import { svg } from "../dom.js";
import * as format from "../format.js";
import { chart } from "./chart.js";
import { cross, disc, halo, key, label, line, ring, rule, series, triangle, yAxis } from "./marks.js";
import { errorScale } from "./scales.js";

const CHARACTER_PX = 6.5;

/** The end of a module's path, longer first. A bare index would say nothing. */
function shortNames(name) {
  const parts = name.split(".");
  return [parts.slice(-2).join("."), ...parts.slice(-1).filter((part) => !/^\d+$/.test(part))];
}

function describe(node) {
  const figure = (error) => `${format.number(error.max_rel_error)}${error.diverges ? ", diverges" : ""}`;
  return [
    `${node.node} (${node.op})`,
    node.module,
    node.accumulated && `Accumulated ${figure(node.accumulated)}`,
    node.local && `Added ${figure(node.local)}`,
  ]
    .filter(Boolean)
    .join("\n");
}

/** Relative error at each node, over a band for each module. `first` is the index of the first divergence, or -1. */
export function layerErrors({ nodes, groups, first, open }) {
  const legend = [
    key("data", disc, "Accumulated up to this operation"),
    key("compiled", ring, "Added by it alone, on eager's inputs"),
    first >= 0 && [
      key("fail", cross, "Diverges"),
      key("fail", halo, "Diverges by itself"),
      key("fail", triangle, "First divergence"),
    ],
  ];
  const errors = nodes.flatMap((node) => [node.accumulated, node.local]).filter(Boolean);

  return chart({ name: "Error by layer", height: 300, margin: { top: 26 }, legend }, (box) => {
    const step = (box.right - box.left) / nodes.length;
    const x = (index) => box.left + (index + 0.5) * step;
    const y = errorScale(
      errors.map((error) => error.max_rel_error),
      [box.bottom, box.top],
    );
    const trace = (kind) =>
      nodes.flatMap(({ [kind]: error }, index) =>
        error ? { x: x(index), y: y(error.max_rel_error), diverges: error.diverges } : [],
      );
    const [accumulated, local] = [trace("accumulated"), trace("local")];
    const shapes = (points, diverges, shape) =>
      points.filter((point) => point.diverges === diverges).map((point) => shape(point.x, point.y));

    const band = ({ name, start, members }, index) => {
      const [left, width] = [box.left + start * step, members.length * step];
      const fitting = shortNames(name).find((text) => text.length * CHARACTER_PX < width);
      return [
        index % 2 === 1 && svg("rect.band", { x: left, y: box.top, width, height: box.bottom - box.top }),
        fitting && label(left + width / 2, box.bottom + 18, fitting),
      ];
    };
    const flag = () => {
      const [offset, anchor] = first > nodes.length / 2 ? [-10, "end"] : [10, "start"];
      return [
        rule("dashed", x(first), box.top - 8, x(first), box.bottom),
        triangle(x(first), box.top - 16),
        label(x(first) + offset, box.top - 12, nodes[first].node, anchor, "callout"),
      ];
    };

    return {
      marks: [
        groups.map(band),
        yAxis(box, y, format.number, "Relative error"),
        label(
          (box.left + box.right) / 2,
          box.bottom + 36,
          `${format.plural(nodes.length, "operation")}, in the model's order`,
        ),
        series("data", line("stroke", accumulated), step > 5 && shapes(accumulated, false, disc)),
        series("compiled", shapes(local, false, ring)),
        series("fail", shapes(accumulated, true, cross), shapes(local, true, halo), first >= 0 && flag()),
      ],
      points: nodes.flatMap((node, index) => {
        const error = node.accumulated ?? node.local;
        return error
          ? { x: x(index), y: y(error.max_rel_error), tip: describe(node), open: () => open(index) }
          : [];
      }),
    };
  });
}
