// Line icons on a 16 by 16 grid. Each state has its own outline, so none depends on colour.
import { svg } from "../dom.js";

const RING = "M8 1.5a6.5 6.5 0 1 0 0 13a6.5 6.5 0 0 0 0-13z";

const PATHS = {
  pass: `${RING}M5.2 8.2l2 2l3.6-4.2`,
  fail: "M5.3 1.5h5.4l3.8 3.8v5.4l-3.8 3.8H5.3l-3.8-3.8V5.3zM5.8 5.8l4.4 4.4m0-4.4l-4.4 4.4",
  unsure: `${RING}M6.2 6.3a1.8 1.8 0 1 1 2.7 1.6c-.6.3-.9.6-.9 1.2M8 11.4v.1`,
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  note: `${RING}M8 7.5V11M8 5v.1`,
  queued: `${RING}M8 4.5V8l2.3 1.5`,
  running: "M8 1.5A6.5 6.5 0 1 1 1.5 8",
  cancelled: `${RING}M3.5 12.5l9-9`,
  waiting: "M8 4.5a3.5 3.5 0 1 0 0 7a3.5 3.5 0 0 0 0-7z",
  check: "M3 8.5l3.2 3.2L13 4.5",
  close: "M4 4l8 8m0-8l-8 8",
  copy: "M5.5 5.5h8v8h-8zM10.5 3V2.5h-8v8H3",
  download: "M8 2v8M4.5 7L8 10.5L11.5 7M2.5 13.5h11",
  upload: "M8 10.5v-8M4.5 5.5L8 2l3.5 3.5M2.5 13.5h11",
  file: "M3.5 1.5h6l3 3v10h-9zM9 1.5V5h3.5",
  up: "M8 12.5v-9M4.5 7L8 3.5L11.5 7",
  down: "M8 3.5v9M4.5 9L8 12.5L11.5 9",
  next: "M3 8h10M9 4l4 4l-4 4",
};

export const icon = (name) =>
  svg(
    `svg.icon.icon-${name}`,
    { viewBox: "0 0 16 16", "aria-hidden": "true" },
    svg("path", { d: PATHS[name] }),
  );
