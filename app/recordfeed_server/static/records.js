// Pages through records.

import { call, mayPass, readRecords } from "./api.js";
import { card, el, fill, latestOnly, onChange, problem } from "./dom.js";
import { count, size, visible } from "./format.js";
import { change } from "./place.js";
import { expander, valueList } from "./values.js";

const PAGE_RECORDS = 5;
const STEPS_SHOWN = 4;
const MOST_STEPS = 1000;

function stepList(steps, known, most = STEPS_SHOWN) {
  if (steps.every((step) => step?.length === 1)) return valueList(steps.flat(), known);
  const label = `${count(steps.length - most)} more steps`;
  const list = el(
    "div",
    el("ol.steps", { start: 0 }, steps.slice(0, most).map((step) => el("li", valueList(step, known)))),
    steps.length > most &&
      (most < MOST_STEPS
        ? expander(label, () => list, () => stepList(steps, known, MOST_STEPS))
        : el("span.quiet", `and ${label}`)),
  );
  return list;
}

function recordView(record, number, features) {
  const fields = (section, show, stored = record[section]) =>
    Object.entries(stored ?? {}).map(([name, value]) => {
      const shown = show(value, features.get(`${section}/${name}`));
      const isShort = value?.length === 1 && !shown.querySelector("img") && shown.textContent.length < 30;
      return el(isShort || !value ? "div" : "div.wide", el("dt.name", visible(name)), el("dd", shown));
    });
  const last = record.stands_for && ` to #${count(number + record.stands_for - 1)}`;
  if (record.error) return el("article.record", el("h3", `#${count(number)}`, last), problem(record.error));
  const place = `${visible(record.file)} · offset ${count(record.offset)} · ${size(record.size)}`;
  return el(
    "article.record",
    el("h3", `#${count(number)}`, el("span.quiet", place)),
    el(
      "dl",
      fields("features", valueList, "bytes" in record ? { bytes: [record.bytes] } : undefined),
      fields("sequence_features", stepList),
    ),
  );
}

const position = (wanted) => Math.min(Math.max(Math.floor(wanted) || 0, 0), Number.MAX_SAFE_INTEGER);

export function recordsCard({ features, fitting }, explain, leaving) {
  const nextLoad = latestOnly();
  const pageSize = fitting(PAGE_RECORDS);
  const byKey = new Map(features.map((feature) => [`${feature.section}/${feature.name}`, feature]));
  const [trouble, body, ofTotal] = [el("div"), el("div"), el("span.quiet")];
  // The buttons go by the page on show, not by the one asked for, which may be slow or fail.
  let shown = { at: 0, records: 0, hasNext: false };
  let chosen, total, lastFilled;
  let isFirstLoad = true;

  const goTo = (wanted) => change({ at: position(wanted) || undefined });
  const from = el("input", { type: "number", min: 0, ariaLabel: "First record", onchange: () => goTo(from.valueAsNumber) });
  // `disabled` would drop the keyboard's focus.
  const back = el("button", { onclick: () => shown.at > 0 && goBack() }, "Previous");
  const next = el("button", { onclick: () => shown.hasNext && goTo(shown.next) }, "Next");

  function setTotal(known) {
    total = known;
    fill(ofTotal, total !== undefined && `of ${count(total)}`);
  }

  /** From past the end, to the last page; or to the last one seen, if the records cannot be counted. */
  async function goBack() {
    if (shown.records) return goTo(shown.at - pageSize);
    const end = total ?? (await call("v1/files", { ...chosen, count: true }, leaving).catch(() => ({}))).records;
    if (!leaving.aborted) goTo(end === undefined ? lastFilled : Math.min(end, shown.at) - pageSize);
  }

  const show = onChange(async ({ choice, at }) => {
    const signal = AbortSignal.any([nextLoad(), leaving]);
    function tryAgain() {
      show.forget();
      show({ choice, at });
    }
    const failed = (error) => [explain(error), mayPass(error) && el("p", el("button", { onclick: tryAgain }, "Try again"))];
    from.value = at;
    body.ariaBusy = "true";
    try {
      // One more than a page tells whether there is another.
      const { records, error } = await readRecords({ ...choice, skip: at, limit: pageSize + 1 }, signal);
      // One line stands for all the records that a cut TFDS shard has lost.
      const numbers = [at];
      for (const record of records) numbers.push(numbers.at(-1) + (record.stands_for ?? 1));
      shown = { at, records: records.length, hasNext: records.length > pageSize, next: numbers[pageSize] };
      if (records.length) lastFilled = at;
      if (!error && !shown.hasNext && (records.length || !at)) setTotal(numbers.at(-1));
      fill(trouble);
      fill(
        body,
        records.slice(0, pageSize).map((record, index) => recordView(record, numbers[index], byKey)),
        error && failed(error),
        !error && !records.length && el("p.quiet", at ? "That is past the last record." : "There are no records."),
      );
      if (isFirstLoad && at) element.scrollIntoView(); // a link or a reload names this record
    } catch (error) {
      if (signal.aborted) return;
      show.forget();
      from.value = shown.at;
      fill(trouble, failed(error));
    }
    isFirstLoad = false;
    back.ariaDisabled = String(shown.at === 0);
    next.ariaDisabled = String(!shown.hasNext);
    body.ariaBusy = "false";
  });

  const choose = onChange((choice) => {
    [chosen, lastFilled, shown] = [choice, 0, { at: 0, records: 0, hasNext: false }];
    setTotal(undefined);
    fill(body);
  });

  const controls = el("span.controls", back, from, ofTotal, next);
  const element = card("records", "Records", [el("span.quiet", "as stored"), controls], trouble, body);
  return {
    element,
    setTotal,
    update(choice, at) {
      choose(choice);
      show({ choice, at: position(at) });
    },
  };
}
