// A scale maps a value to a pixel, and `ticks(count)` gives round values to label.

export function extent(values) {
  return values.reduce(
    ([low, high], value) => [Math.min(low, value), Math.max(high, value)],
    [Infinity, -Infinity],
  );
}

/** The extent with a margin on each side, and some width even if all values are equal. */
export function padded([low, high], share = 0.05) {
  const margin = high * share - low * share || Math.abs(high) * share || 1;
  return [Math.max(low - margin, -Number.MAX_VALUE), Math.min(high + margin, Number.MAX_VALUE)];
}

function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => factor * power * count >= span * 0.999);
}

function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Number.isFinite(length) ? Array.from({ length }, (_, index) => (first + index) * step) : [];
}

export function linear([low, high], [start, end], { whole = false } = {}) {
  // In halves, because the distance between two float64 values can overflow.
  const half = high / 2 - low / 2;
  const scale = (value) => start + ((value / 2 - low / 2) / half) * (end - start);
  scale.ticks = (count) => multiples(low, high, Math.max(roundStep(half, count / 2), whole ? 1 : 0));
  return scale;
}

/** Spans whole decades. A value outside them, such as zero or infinity, sits on the nearer edge. */
export function logarithmic([low, high], range) {
  const first = Math.floor(Math.log10(low));
  const last = Math.max(Math.ceil(Math.log10(high)), first + 1);
  const byExponent = linear([first, last], range);
  const scale = (value) => byExponent(Math.min(Math.max(Math.log10(value), first), last));
  scale.ticks = (count) =>
    multiples(first, last, Math.ceil((last - first) / count)).map((power) => 10 ** power);
  return scale;
}

const ZERO_GAP_PX = 22;
const MOST_DECADES = 14;

/** Logarithmic, bottom to top, with a line of its own at the bottom for errors that are exactly zero. */
export function errorScale(errors, [bottom, top]) {
  const positive = errors.filter((error) => error > 0);
  if (!positive.length) return Object.assign(() => bottom, { ticks: () => [0] });
  const [low, high] = extent(positive);
  const decades = logarithmic([Math.max(low, high / 10 ** MOST_DECADES), high], [bottom - ZERO_GAP_PX, top]);
  const scale = (error) => (error > 0 ? decades(error) : bottom);
  scale.ticks = (count) => [0, ...decades.ticks(count)];
  return scale;
}
