// How numbers, sizes and dates read. The API spells NaN and the infinities as strings.

export const MISSING = "–";

const isMissing = (value) => value === null || value === undefined;

/** A measurement, to a few significant digits. */
export function number(value, digits = 3) {
  if (isMissing(value)) return MISSING;
  const x = Number(value);
  if (!Number.isFinite(x)) return String(x);
  if (x === 0) return "0";
  if (Math.abs(x) >= 1e-3 && Math.abs(x) < 1e6) return String(Number(x.toPrecision(digits)));
  return x.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

export const isFloat = (dtype) => dtype.includes("float");

/** One element of a tensor, with enough digits to tell it from its neighbours. */
export function element(value, dtype) {
  if (dtype === "bool") return Number(value) ? "True" : "False";
  if (isFloat(dtype)) return number(value, dtype === "float64" ? 17 : 9);
  return String(value);
}

const GROUPED = new Intl.NumberFormat("en-US");
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact" });

export const count = (value) => (isMissing(value) ? MISSING : GROUPED.format(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const compact = (value) => COMPACT.format(value);
export const ratio = (value) =>
  isMissing(value) ? MISSING : `${value < 0.1 ? number(value, 2) : value.toFixed(2)}×`;
export const shape = (sizes) => (sizes.length ? `[${sizes.join(", ")}]` : "scalar");

export function percent(share) {
  if (isMissing(share)) return MISSING;
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.99) return ">99%";
  return `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
}

/** A relative error or its budget, in percent, with digits enough to compare the two. */
export const share = (value) => (isMissing(value) ? MISSING : value ? `${number(100 * value)}%` : "0");

export function milliseconds(ms) {
  if (isMissing(ms)) return MISSING;
  if (ms === 0) return "0";
  if (ms >= 1000) return `${number(ms / 1000)} s`;
  return ms < 1 ? `${number(ms * 1000)} µs` : `${number(ms)} ms`;
}

export const seconds = (value) => (isMissing(value) ? MISSING : milliseconds(value * 1000));

export function bytes(size) {
  const units = ["bytes", "kB", "MB", "GB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), units.length - 1);
  return `${number(size / 1000 ** power)} ${units[power]}`;
}

export function date(timestamp, { precise = false } = {}) {
  const moment = new Date(timestamp);
  const year = moment.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const time = { hour: "2-digit", minute: "2-digit", second: precise ? "2-digit" : undefined };
  return moment.toLocaleString(undefined, { year, month: "short", day: "numeric", ...time });
}

/** How far an element may be from eager's. */
export const tolerance = ({ rtol, atol }) =>
  isMissing(rtol) ? MISSING : rtol || atol ? `${number(atol)} + ${number(rtol)} × |eager|` : "Exactly equal";

/** An output's name, with its key if the model returns a dict. */
export const outputName = (name, outputs) => {
  const key = outputs.find((output) => output.name === name)?.key;
  return key ? `${name} (${key})` : name;
};

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).replaceAll("_", " ");

/** A run's or a served model's, and until a run is done what was asked for. */
export const precision = ({ precision, options, plan_filename }) =>
  precision ?? options.plan?.precision ?? options.precision ?? (plan_filename ? "planned" : "exact");

/** A pipeline is a name, or the user's own pass text. */
export const pipeline = (text = "tuned") => (["tuned", "reference"].includes(text) ? text : "custom");
