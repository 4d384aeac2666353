// Numbers as text, and as a histogram. JSON gives NaN and the infinities as strings.

import { el, styled } from "./dom.js";
import { count, plural } from "./format.js";

const BINS = 20;

export const isNumber = (value) => Number.isFinite(value) || typeof value === "bigint";

/** A Number this large is a float, or an int64 that an old browser has rounded. */
export const numberText = (value) =>
  typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);

const whole = (value) => (typeof value === "bigint" ? value : BigInt(Math.round(value)));
const distance = (from, to) =>
  typeof from === "number" && typeof to === "number" ? to - from : Number(whole(to) - whole(from));

/** In the form of the server's statistics. */
export function rangeOf(values) {
  const finite = values.filter(isNumber);
  return {
    min: finite.reduce((a, b) => (b < a ? b : a), finite[0]),
    max: finite.reduce((a, b) => (b > a ? b : a), finite[0]),
    non_finite: values.length - finite.length,
  };
}

/** With enough digits to tell the ends apart, and a count of what the range leaves out. */
export function rangeText({ min, max, mean, non_finite }) {
  const others = non_finite > 0 && `${count(non_finite)} NaN or infinite`;
  if (!isNumber(min)) return others;
  const width = distance(min, max);
  const magnitude = Math.log10(Math.max(Math.abs(Number(min)), Math.abs(Number(max))));
  const sharedDigits = Math.ceil(magnitude - Math.log10(width));
  // Rounding before the point would show 12345.5 as 12350, which looks exact.
  const toFirstDecimal = magnitude < 14 ? Math.floor(magnitude) + 2 : 0;
  const digits = Math.max(sharedDigits + 2, toFirstDecimal, 4);
  const rounded = (value) =>
    numberText(typeof value === "bigint" || Number.isSafeInteger(value) ? value : Number(value.toPrecision(Math.min(digits, 17))));
  // The mean is a double, which cannot lie between two large integers that are close.
  const middle = width > 0 && isNumber(mean) && digits <= 15 && `mean ${rounded(mean)}`;
  return [width ? `${rounded(min)} to ${rounded(max)}` : numberText(min), middle, others].filter(Boolean).join(" · ");
}

/** Of the finite values, over that range. Nothing if it has no width. */
export function histogram(values, { min, max }) {
  const finite = values.filter(isNumber);
  const width = finite.length && isNumber(min) && distance(min, max);
  if (!width) return null;
  const fewIntegers = width < 2 * BINS && Number.isInteger(width) && finite.every((value) => whole(value) == value);
  const bins = new Array(fewIntegers ? width + 1 : BINS).fill(0);
  for (const value of finite) {
    const at = Math.floor((distance(min, value) / width) * bins.length);
    bins[Math.min(Math.max(at, 0), bins.length - 1)] += 1;
  }
  const tallest = Math.max(...bins);
  const bar = (held) =>
    styled(el(held ? "i" : "i.empty", { title: plural(held, "value") }), { height: `${(100 * held) / tallest}%` });
  return el("span.bars", bins.map(bar));
}
