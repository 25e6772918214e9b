// Shapes, axes and legend entries. A series differs from the next in shape as well as in colour.
import { h, svg } from "../dom.js";

const X_TICK_SPACING_PX = 70;
const Y_TICK_SPACING_PX = 36;

export const dot = (x, y) => svg("circle.soft", { cx: x, cy: y, r: 2.75 });
export const disc = (x, y) => svg("circle.solid", { cx: x, cy: y, r: 3.25 });
export const ring = (x, y) => svg("circle.hollow", { cx: x, cy: y, r: 2.75 });
export const halo = (x, y) => svg("circle.stroke", { cx: x, cy: y, r: 6.5 });
export const square = (x, y) => svg("rect.solid", { x: x - 5, y: y - 5, width: 10, height: 10 });
export const cross = (x, y) => svg("path.stroke", { d: `M${x - 3.5} ${y - 3.5}l7 7m0-7l-7 7` });
export const triangle = (x, y) => svg("path.solid", { d: `M${x - 6} ${y - 5}h12l-6 11z` });
export const dash = (x, y) => svg("path.dashed", { d: `M${x - 6} ${y}h12` });

export const series = (name, ...marks) => svg(`g.series-${name}`, marks);
export const line = (kind, points) =>
  svg(`polyline.${kind}`, { points: points.map(({ x, y }) => `${x},${y}`).join(" ") });
export const rule = (kind, x1, y1, x2, y2) => svg(`line.${kind}`, { x1, y1, x2, y2 });
export const label = (x, y, text, anchor = "middle", kind) =>
  svg("text", { x, y, "text-anchor": anchor, class: kind }, text);

export const key = (name, shape, text) =>
  h("span", svg("svg", { viewBox: "0 0 12 12", "aria-hidden": "true" }, series(name, shape(6, 6))), text);

export function xAxis(box, scale, format, title, spacing = X_TICK_SPACING_PX) {
  const ticks = scale.ticks(Math.max((box.right - box.left) / spacing, 2));
  return [
    rule("axis", box.left, box.bottom, box.right, box.bottom),
    ticks.map((tick) => [
      rule("axis", scale(tick), box.bottom, scale(tick), box.bottom + 4),
      label(scale(tick), box.bottom + 17, format(tick)),
    ]),
    label((box.left + box.right) / 2, box.bottom + 34, title),
  ];
}

export function yAxis(box, scale, format, title) {
  const ticks = scale.ticks((box.bottom - box.top) / Y_TICK_SPACING_PX);
  return [
    ticks.map((tick) => [
      rule("grid", box.left, scale(tick), box.right, scale(tick)),
      label(box.left - 6, scale(tick) + 4, format(tick), "end"),
    ]),
    yTitle(box, title),
  ];
}

export const yTitle = (box, title) =>
  svg("g", { transform: `translate(8 ${(box.top + box.bottom) / 2}) rotate(-90)` }, label(0, 0, title));

/** A horizontal bar for a table or a list, filled to `share` of its width. */
export const meter = (name, share) =>
  h(
    `span.meter.series-${name}`,
    { "aria-hidden": "true" },
    h("span", { style: { width: `${100 * Math.min(share, 1)}%` } }),
  );
