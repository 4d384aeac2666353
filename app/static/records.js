// Pages through records.

import { readRecords } from "./api.js";
import { el, fill, latestOnly, problem } from "./dom.js";
import { count, size, visible } from "./format.js";
import { valueList } from "./values.js";

const STEPS_SHOWN = 4;
const MOST_STEPS = 1000;

function stepList(steps, most = STEPS_SHOWN) {
  if (steps.every((step) => step?.length === 1)) return valueList(steps.flat());
  const label = `${count(steps.length - most)} more steps`;
  const expand = () => list.replaceWith(stepList(steps, MOST_STEPS));
  const list = el(
    "div",
    el("ol.steps", { start: 0 }, steps.slice(0, most).map((step) => el("li", valueList(step)))),
    steps.length > most &&
      (most < MOST_STEPS ? el("button.link", { onclick: expand }, label) : el("span.quiet", `and ${label}`)),
  );
  return list;
}

function recordView(record, number) {
  const fields = (section, show) =>
    Object.entries(section ?? {}).map(([name, value]) => {
      const shown = show(value);
      const isShort = value?.length === 1 && !shown.querySelector("img") && shown.textContent.length < 30;
      return el(isShort || !value ? "div" : "div.wide", el("dt.name", visible(name)), el("dd", shown));
    });
  const place = `${visible(record.file)} · offset ${count(record.offset)} · ${size(record.size)}`;
  return el(
    "article.record",
    el("h3", `#${count(number)}`, el("span.quiet", place)),
    el(
      "dl",
      fields("bytes" in record ? { bytes: [record.bytes] } : record.features, valueList),
      fields(record.sequence_features, stepList),
    ),
  );
}

export function recordsCard(pattern, pageSize, leaving) {
  const nextLoad = latestOnly();
  const body = el("div");
  const from = el("input", { type: "number", min: 0, value: 0, ariaLabel: "First record" });
  const back = el("button", { onclick: () => show(from.valueAsNumber - pageSize) }, "Previous");
  const next = el("button", { onclick: () => show(from.valueAsNumber + pageSize) }, "Next");
  from.onchange = () => show(from.valueAsNumber);

  async function show(wanted) {
    const signal = AbortSignal.any([nextLoad(), leaving]);
    const skip = Math.min(Math.max(Math.floor(wanted) || 0, 0), Number.MAX_SAFE_INTEGER);
    from.value = skip;
    back.disabled = skip === 0;
    body.ariaBusy = "true";
    try {
      // One more than a page tells whether there is another.
      const { records, error } = await readRecords({ file_pattern: pattern, skip, limit: pageSize + 1 }, signal);
      next.disabled = records.length <= pageSize;
      fill(
        body,
        records.slice(0, pageSize).map((record, at) => recordView(record, skip + at)),
        error && problem(error),
        !records.length && el("p.quiet", skip ? "That is past the last record." : "There are no records."),
      );
    } catch (error) {
      if (signal.aborted) return;
      fill(body, problem(error));
    }
    body.ariaBusy = "false";
  }

  show(0);
  return el(
    "section.card",
    { id: "records" },
    el("div.heading", el("h2", "Records"), el("span.quiet", "as stored"), el("span.controls", back, from, next)),
    body,
  );
}
