// The frame of every chart: it redraws at the width it is given, and reads out the point under the
// pointer or, with the arrow keys, each point in turn.
import { fill, h, svg } from "../dom.js";

const MARGIN = { top: 10, right: 14, bottom: 38, left: 56 };
const REACH_PX = 40;

/**
 * `draw(box)` gets the plot area, `{left, right, top, bottom}`, and returns `{marks, points}`: the SVG to show
 * and the places worth reading, each `{x, y, tip, open?}`. `open` runs on a click or on Enter.
 */
export function chart({ name, height = 220, margin, legend = [] }, draw) {
  const canvas = svg("svg", { height, "aria-hidden": "true" });
  const cursor = svg("circle.cursor", { r: 6 });
  const tooltip = h("div.tooltip", { role: "status" });
  const label = `${name}. The arrow keys read its points.`;
  const frame = h("div.chart", { tabindex: 0, role: "group", "aria-label": label }, canvas, tooltip);
  let points = [];
  let current = -1;

  function read(index) {
    current = index;
    const point = points[index];
    tooltip.textContent = point?.tip ?? "";
    frame.style.cursor = point?.open ? "pointer" : "";
    if (!point) return cursor.remove();
    cursor.setAttribute("transform", `translate(${point.x} ${point.y})`);
    canvas.append(cursor);
    const left = Math.min(point.x - tooltip.offsetWidth / 2, frame.clientWidth - tooltip.offsetWidth);
    Object.assign(tooltip.style, { left: `${Math.max(left, 0)}px`, top: `${point.y - 10}px` });
  }

  function readNearest(event) {
    const { left, top } = canvas.getBoundingClientRect();
    const distances = points.map(({ x, y }) => Math.hypot(left + x - event.clientX, top + y - event.clientY));
    read(distances.indexOf(distances.reduce((a, b) => Math.min(a, b), REACH_PX)));
  }

  frame.addEventListener("pointermove", readNearest);
  frame.addEventListener("pointerdown", readNearest);
  frame.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && read(-1));
  frame.addEventListener("blur", () => read(-1));
  frame.addEventListener("click", () => points[current]?.open?.());
  frame.addEventListener("keydown", (event) => {
    if (event.key === "Enter") points[current]?.open?.();
    if (event.key === "Escape") read(-1);
    const target = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[event.key];
    if (target === undefined || event.altKey) return;
    event.preventDefault();
    read(Math.min(Math.max(target, 0), points.length - 1));
  });

  new ResizeObserver(() => {
    if (!frame.clientWidth) return;
    const { top, right, bottom, left } = { ...MARGIN, ...margin };
    const drawn = draw({ top, left, right: frame.clientWidth - right, bottom: height - bottom });
    points = drawn.points;
    fill(canvas, drawn.marks);
    read(-1);
  }).observe(frame);

  return h("figure", frame, h("figcaption.legend", legend));
}

export const noChart = (reason) => h("p.no-chart", reason);
