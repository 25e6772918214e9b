// Which runs of one model are worse than the one before. Only runs with the same `setup` are compared.
import * as format from "./format.js";

const ERROR_GROWTH = 10;
const SLOWDOWN = 1.1;

function parityRegression(run, before) {
  if (before.verdict === "pass" && run.verdict === "fail") return "Parity no longer passes";
  if (before.status === "done" && run.status === "failed") return "No longer runs";
  const growth = run.max_abs_error / before.max_abs_error;
  return before.max_abs_error > 0 && growth >= ERROR_GROWTH
    ? `Error grew ${format.number(growth, 2)}×`
    : null;
}

// The spreads must not overlap, or it is noise; and the speed-up must fall too, or the machine was slower.
function speedRegression(run, before) {
  const slowdown = run.compiled_ms / before.compiled_ms;
  const real = run.compiled_p05_ms > before.compiled_p95_ms && before.speedup / run.speedup >= SLOWDOWN;
  if (!real || slowdown < SLOWDOWN) return null;
  return `${format.ratio(slowdown)} as slow`;
}

const hasEnded = (run) => run.status === "done" || run.status === "failed";
export const isTimed = (run) => run.speedup !== null && !run.overlapped;

/** For runs oldest first, a map from the id of each that regressed to `{text, since}`. */
function find(runs, judge) {
  const latest = new Map();
  const found = new Map();
  for (const run of runs) {
    const since = latest.get(run.setup);
    const text = since && judge(run, since);
    if (text) found.set(run.id, { text, since });
    latest.set(run.setup, run);
  }
  return found;
}

export const findRegressions = (runs) => ({
  parity: find(runs.filter(hasEnded), parityRegression),
  speed: find(runs.filter(isTimed), speedRegression),
});
