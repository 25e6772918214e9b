// How a run ended, as a word, an icon and a colour.
import { h } from "../dom.js";
import { icon } from "./icon.js";

export const OUTCOMES = {
  pass: { label: "Pass", tone: "pass", symbol: "pass" },
  fail: { label: "Fail", tone: "fail", symbol: "fail" },
  inconclusive: { label: "Inconclusive", tone: "unsure", symbol: "unsure" },
  skipped: { label: "Skipped", tone: "neutral", symbol: "cancelled" },
  queued: { label: "Queued", tone: "neutral", symbol: "queued" },
  running: { label: "Running", tone: "neutral", symbol: "running" },
  failed: { label: "Error", tone: "fail", symbol: "warning" },
  cancelled: { label: "Cancelled", tone: "neutral", symbol: "cancelled" },
};

export const isActive = (run) => run.status === "queued" || run.status === "running";

export const badge = ({ label, tone, symbol }) => h(`span.badge.tone-${tone}`, icon(symbol), label);
export const verdictBadge = (verdict) => badge(OUTCOMES[verdict]);

/** For a whole run or a row of a list: its verdict, or its status if it has none. */
export const runBadge = (run) => verdictBadge(run.verdict ?? run.parity?.verdict ?? run.status);
