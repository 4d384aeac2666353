// Chooses records: a TFDS folder's splits, `split` and `where`.

import { el, fill, labelled, onChange, problem } from "./dom.js";
import { count, visible } from "./format.js";
import { change } from "./place.js";

const OPTIONS = ["split", "where"];

/** The options that name the chosen records, for any route. */
export function choiceOf({ source, schema }, place) {
  const present = schema?.present_splits ?? {};
  const usual = present.train ?? Object.values(present)[0] ?? (source.tfds && "all");
  const split = place.split || usual;
  return { ...source, ...(split && { split }), ...(place.where && { where: place.where }) };
}

/** An expression for this data, if there is a plain one. */
function exampleOf(features) {
  const usable = features.filter(({ section }) => section === "features");
  const term = ({ name }) => (/^[a-z_]\w*$/i.test(name) ? name : `f[${JSON.stringify(name)}]`);
  const number = usable.find(({ max_len, min, max }) => max_len === 1 && min < max);
  const list = usable.find(({ min_len, max_len, spec }) => min_len < max_len && !spec?.shape?.length);
  if (number) return `${term(number)} > ${number.min}`;
  return list ? `len(${term(list)}) > ${list.min_len}` : "label == 1";
}

export function choiceCard({ source, schema, features }) {
  const box = (example) => el("input", { placeholder: `such as ${example}`, spellcheck: false, autocomplete: "off" });
  const split = box(source.tfds ? "train[:90%]" : "[:90%]");
  const where = box(exampleOf(features));
  const refusal = el("div");
  const choose = (wanted) => change({ split: wanted.trim() || undefined, where: where.value.trim() || undefined, at: undefined });
  const splits = Object.entries(schema?.splits ?? {}).map(([name, records]) => {
    const value = Object.hasOwn(schema.present_splits, name) ? schema.present_splits[name] : name;
    return el("button", { value, onclick: () => choose(value) }, visible(name), " ", el("span.quiet", count(records)));
  });
  function onsubmit(event) {
    event.preventDefault();
    choose(split.value);
  }
  // Leaving a box chooses too, so that the lines never differ from what is typed.
  const form = el("form.fields", { onsubmit, onchange: onsubmit }, labelled("split", split), labelled("where", where), el("button", "Choose"));
  return {
    element: el("section.card", { id: "choice", ariaLabel: "Choose records" }, splits.length > 0 && el("div.values.splits", splits), form, refusal),
    update: onChange((choice) => {
      split.value = choice.split ?? "";
      where.value = choice.where ?? "";
      for (const button of splits) button.ariaPressed = String(button.value === choice.split);
      fill(refusal);
    }),
    /** What a card shows for an error. One about the choice is shown once, beside its box. */
    explain(error) {
      if (!OPTIONS.includes(error.option)) return problem(error);
      fill(refusal, problem(error));
      return el("p.quiet", `There is nothing to show for that ${error.option}.`);
    },
  };
}
