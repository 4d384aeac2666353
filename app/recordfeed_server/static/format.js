// Numbers and names, as people read them.

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun, nouns = `${noun}s`) => `${count(number)} ${number === 1 ? noun : nouns}`;
export const span = (low, high) => (low === high ? count(low) : `${count(low)}–${count(high)}`);
export const compact = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
}).format;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  const scaled = bytes / 1000 ** power;
  return `${scaled.toFixed(power && scaled < 100 ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** Never rounds to none or to all. */
export function share(part, whole) {
  if (part === 0 || part === whole) return part ? "100%" : "0%";
  const percent = (100 * part) / whole;
  return percent < 0.1 || percent > 99.9 ? `${count(part)} of ${count(whole)}` : `${percent.toFixed(1)}%`;
}

/** Replaces what cannot be seen, or would reorder its neighbours, by `escape(character)`. */
export const escapeUnseen = (text, escape) => text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, escape);

export const visible = (text) =>
  escapeUnseen(text, (each) => (each === "\n" ? "\\n" : `\\u{${each.codePointAt(0).toString(16)}}`));
