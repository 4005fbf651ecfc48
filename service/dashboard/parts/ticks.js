// Axes, by Heckbert's "nice numbers". Each is {ticks: [{value, text}], place}, and `place` maps a
// value to [0, 1]. A label has as many digits as its step needs, so no two are alike.

import { size } from "../core/format.js";

function niceTicks(values, wanted, leastStep) {
  let low = Math.min(...values);
  let high = Math.max(...values);
  if (high - low <= 1e-6 * Math.abs(high)) {
    const margin = Math.abs(high) / 20 || 1;
    low -= margin;
    high += margin;
  }
  const rough = Math.max((high - low) / wanted, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  const length = Math.ceil(high / step) - first + 1;
  return { step, values: Array.from({ length }, (_, place) => (first + place) * step) };
}

function axis(values, text, scale = (value) => value) {
  const low = scale(values[0]);
  const span = scale(values.at(-1)) - low;
  return {
    ticks: values.map((value) => ({ value, text: text(value) })),
    place: (value) => (scale(value) - low) / span,
  };
}

export function numberAxis(given, wanted, leastStep = 0) {
  const { step, values } = niceTicks(given, wanted, leastStep);
  const digits = Math.min(20, Math.max(0, -Math.floor(Math.log10(step) + 1e-9)));
  return axis(values, (value) => value.toFixed(digits));
}

export const epochAxis = (given, wanted) => numberAxis([0, ...given], wanted, 1);

export function shareAxis(given, wanted) {
  const { values } = niceTicks([0, ...given], wanted, 1e-6);
  return axis(values, (value) => `${Number((100 * value).toPrecision(6))}%`);
}

// Logarithmic, with the finest ticks that fit: at 1, 2 and 5, or at 1 and 3, or at powers of ten.
export function bytesAxis(given, wanted) {
  const low = Math.min(...given);
  const high = Math.max(...given);
  const ladder = (base, factors) => {
    const powers = Array.from({ length: 16 }, (_, power) => base ** power);
    const all = powers.flatMap((power) => factors.map((factor) => factor * power));
    const first = Math.max(
      0,
      all.findLastIndex((value) => value < low),
    );
    return all.slice(first, all.findIndex((value) => value > high) + 1);
  };
  const ladders = [ladder(10, [1, 2, 5]), ladder(10, [1, 3]), ladder(10, [1]), ladder(100, [1])];
  const values = ladders.find(({ length }) => length <= wanted + 2) ?? ladders.at(-1);
  return axis(values, size, Math.log10);
}
