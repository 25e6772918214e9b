// A diagnosis's operations three ways, linked to each other: along the model, by module and by source line.
import { layerErrors } from "../../charts/layer-errors.js";
import { card, section } from "../../components/blocks.js";
import { badge } from "../../components/outcome.js";
import { table } from "../../components/table.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";

const FEWEST_GROUPS = 8;
const FEW_OPERATIONS = 30;
const UNITS =
  "Accumulated and added errors are the worst relative ones. Distances to float64 are root mean squares.";

export const nodeAnchor = (index) => `operation-${index}`;

const firstBadge = () => badge({ label: "First divergence", tone: "fail", symbol: "warning" });
const fileName = (path) => path.split(/[/\\]/).at(-1);
const largest = (nodes, kind) =>
  nodes.reduce((most, node) => Math.max(most, node[kind]?.max_rel_error ?? 0), 0);

/** `first` is the index of the first divergence, or -1, and `details` goes under the chart. */
export function layerSections(reported, first, details) {
  const nodes = reported.map((node, index) => ({ ...node, index, isFirst: index === first }));
  const groups = groupByModule(nodes);
  const lines = sourceLines(nodes);
  const open = (index) => location.assign(`#${nodeAnchor(index)}`);
  const caption = "Rounding drifts up slowly. A wrong operation jumps, and adds a large error by itself.";
  const anchors = new Map(lines.flatMap((line) => line.members.map((node) => [node, line.anchor])));
  return [
    card({ title: "Error by layer", caption, level: "h2" }, layerErrors({ nodes, groups, first, open })),
    details,
    section(
      "By module",
      h("p.muted.small", UNITS),
      h(
        "div.card.flush.dense",
        groups.map((group) => moduleGroup(group, anchors, nodes.length <= FEW_OPERATIONS)),
      ),
    ),
    lines.length > 0 &&
      section("By source line", [...Map.groupBy(lines, (line) => line.file)].map(sourceFile)),
  ];
}

/** Stretches of operations under one module. A long one is split by its submodules, and so on down. */
function groupByModule(nodes) {
  const longest = Math.max(FEW_OPERATIONS, nodes.length / FEWEST_GROUPS);
  function split(stretch, depth) {
    const groups = [];
    for (const node of stretch) {
      const name = node.module.split(".").slice(0, depth).join(".") || "(top level)";
      if (groups.at(-1)?.name !== name) groups.push({ name, start: node.index, members: [] });
      groups.at(-1).members.push(node);
    }
    const divisible = ({ members }) =>
      members.length > longest && members.some((node) => node.module.split(".").length > depth);
    return groups.flatMap((group) => (divisible(group) ? split(group.members, depth + 1) : group));
  }
  return split(nodes, 1);
}

function sourceLines(nodes) {
  const shared = Map.groupBy(
    nodes.filter((node) => node.file),
    (node) => `${node.file}:${node.line}`,
  );
  return [...shared.values()].map((members, index) => ({ ...members[0], members, anchor: `line-${index}` }));
}

function errorCell(error) {
  if (!error) return format.MISSING;
  const figure = format.number(error.max_rel_error);
  const title = `${format.number(error.max_abs_error)} absolute; ${format.count(error.mismatched)} outside the tolerance`;
  return h(
    "span",
    { title },
    error.diverges
      ? [badge({ label: figure, tone: "fail", symbol: "fail" }), h("span.unseen", " diverges")]
      : figure,
  );
}

function moduleGroup({ name, members }, anchors, open) {
  const source = (node) =>
    node.file
      ? h("a", { href: `#${anchors.get(node)}`, title: node.source }, `${fileName(node.file)}:${node.line}`)
      : format.MISSING;
  const distance = (side) => ({
    title: `${format.sentence(side)} to f64`,
    kind: "number muted",
    cell: (node) => format.number(node[`${side}_vs_float64`]?.rms),
  });
  const columns = [
    {
      title: "Operation",
      kind: "wraps",
      cell: (node) =>
        h(
          "span.row",
          h("code", { title: `${node.op}: ${node.dtype} ${format.shape(node.shape)}` }, node.node),
          node.isFirst && firstBadge(),
        ),
    },
    { title: "Submodule", kind: "muted wraps", cell: (node) => node.module.slice(name.length + 1) },
    { title: "Accumulated", kind: "number", cell: (node) => errorCell(node.accumulated) },
    { title: "Added", kind: "number", cell: (node) => errorCell(node.local) },
    distance("compiled"),
    distance("eager"),
    { title: "Source", kind: "wraps", cell: source },
  ];
  const holdsFirst = members.some((node) => node.isFirst);
  const figures = `${format.plural(members.length, "operation")} · largest added ${format.number(largest(members, "local"), 2)}`;
  return h(
    "details.module",
    { open: open || holdsFirst },
    h("summary", h("span.muted.small", figures), name, " ", holdsFirst && firstBadge()),
    table(name, columns, members, (node) => ({
      id: nodeAnchor(node.index),
      tabindex: -1,
      class: node.isFirst && "marked tone-fail",
    })),
  );
}

function sourceFile([file, lines]) {
  const holdsFirst = (line) => line.members.some((node) => node.isFirst);
  const operations = (line) => {
    const { index } = line.members.find((node) => node.isFirst) ?? line;
    return h("a", { href: `#${nodeAnchor(index)}` }, format.plural(line.members.length, "operation"));
  };
  const columns = [
    { title: "Line", kind: "number muted mono tight", cell: (line) => line.line },
    {
      title: "Code",
      kind: "prose",
      cell: (line) => h("span.row", h("code", line.text), holdsFirst(line) && firstBadge()),
    },
    { title: "Compiles to", kind: "number", cell: operations },
    { title: "Largest added", kind: "number", cell: (line) => format.number(largest(line.members, "local")) },
  ];
  const attributes = (line) => ({
    id: line.anchor,
    tabindex: -1,
    class: holdsFirst(line) && "marked tone-fail",
  });
  const sorted = lines.toSorted((a, b) => a.line - b.line);
  return h(
    "div.dense",
    card(
      { title: fileName(file), caption: file !== fileName(file) && file },
      table(file, columns, sorted, attributes),
    ),
  );
}
