import { h, svg } from "../dom.js";
import * as format from "../format.js";
import { chart } from "./chart.js";
import { key, label, series, xAxis, yTitle } from "./marks.js";
import { extent, linear } from "./scales.js";

// One path for each shade paints far sooner than one element for each of two thousand blocks.
const SHADES = 24;
// A few failing blocks are drawn larger than life, to be found at a glance.
const FEW_FAILING = 20;
const FAILING_CELL_PX = 9;

/** The index, along every axis but the last, of a row of the output seen as a matrix. */
function leadingIndex(row, shape) {
  const index = [];
  for (const size of shape.slice(0, -1).reverse()) {
    index.unshift(row % size);
    row = Math.floor(row / size);
  }
  return index;
}

function describe(cell, map, shape) {
  const corner = (row, column) => format.shape([...leadingIndex(row, shape), column]);
  const first = corner(cell.row * map.rows_per_cell, cell.column * map.columns_per_cell);
  const last = corner(
    Math.min((cell.row + 1) * map.rows_per_cell, map.rows) - 1,
    Math.min((cell.column + 1) * map.columns_per_cell, map.columns) - 1,
  );
  const outside = cell.mismatched ? `\n${format.count(cell.mismatched)} outside the tolerance` : "";
  return `${first === last ? first : `${first} to ${last}`}\nLargest finite error ${format.number(cell.error)}${outside}`;
}

function failingCell(x, y, width = FAILING_CELL_PX, height = FAILING_CELL_PX) {
  const arm = Math.min(width, height, 14) / 3.5;
  return [
    svg("rect.solid.cell", { x: x - width / 2, y: y - height / 2, width, height }),
    svg("path.cell-cross", {
      d: `M${x - arm} ${y - arm}l${2 * arm} ${2 * arm}m0 ${-2 * arm}l${-2 * arm} ${2 * arm}`,
    }),
  ];
}

export function errorHeatMap(map, shape) {
  const cells = map.max_abs_error.flatMap((errors, row) =>
    errors.map((error, column) => ({ row, column, error, mismatched: map.mismatched[row][column] })),
  );
  // Failing blocks are drawn apart, so that one huge error does not wash out the pattern in the rest.
  const passing = cells.filter((cell) => cell.error > 0 && !cell.mismatched);
  const failing = cells.filter((cell) => cell.mismatched);
  const [, largest] = extent(passing.map((cell) => cell.error));
  const byShade = Map.groupBy(passing, (cell) => Math.round(SHADES * (cell.error / largest)));
  const legend = [
    passing.length > 0 && h("span", "0", h("span.ramp"), format.number(largest, 2)),
    failing.length > 0 && key("fail", failingCell, "Outside the tolerance"),
  ];
  const rowTitle =
    shape.length > 2 ? `Axes 0 to ${shape.length - 2}, flattened` : shape.length === 2 ? "Axis 0" : "";

  return chart({ name: "Heat map of errors by position", legend }, (box) => {
    const [down, across] = [map.max_abs_error.length, map.max_abs_error[0].length];
    const [width, height] = [(box.right - box.left) / across, (box.bottom - box.top) / down];
    const centre = (cell) => ({
      x: box.left + (cell.column + 0.5) * width,
      y: box.top + (cell.row + 0.5) * height,
    });
    const outline = ({ row, column }) =>
      `M${box.left + column * width} ${box.top + row * height}h${width}v${height}h${-width}z`;
    const shaded = ([shade, alike]) =>
      svg("path.solid.cell", { d: alike.map(outline).join(""), opacity: 0.1 + (0.9 * shade) / SHADES });
    const least = failing.length <= FEW_FAILING ? FAILING_CELL_PX : 0;
    const crossed = ({ x, y }) => failingCell(x, y, Math.max(width, least), Math.max(height, least));
    const columns = linear([-0.5, across * map.columns_per_cell - 0.5], [box.left, box.right], {
      whole: true,
    });
    const rows = linear([-0.5, down * map.rows_per_cell - 0.5], [box.top, box.bottom], { whole: true });
    return {
      marks: [
        svg("rect.band", { x: box.left, y: box.top, width: width * across, height: height * down }),
        series("data", [...byShade].map(shaded)),
        series("fail", failing.map(centre).map(crossed)),
        rowTitle && [
          rows.ticks(4).map((tick) => label(box.left - 6, rows(tick) + 4, format.compact(tick), "end")),
          yTitle(box, rowTitle),
        ],
        xAxis(box, columns, format.compact, `Axis ${shape.length - 1}`, 50),
      ],
      points: cells
        .filter((cell) => cell.error || cell.mismatched)
        .map((cell) => ({ ...centre(cell), tip: describe(cell, map, shape) })),
    };
  });
}
