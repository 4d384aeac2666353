// One real batch for the settings on show, and the lines that stream the same.

import { mayPass, readBatch } from "./api.js";
import { card, el, fill, labelled, latestOnly, notice, onChange } from "./dom.js";
import { plural, visible } from "./format.js";
import { outputViews } from "./outputs.js";
import { change } from "./place.js";
import { packedOutput, settingsFor, streamOptions, valuesOf } from "./settings.js";
import { snippetCards } from "./snippets.js";

function controlFor({ name, label, choices, min, max, placeholder = "default" }, onUse) {
  const isNumber = max !== undefined;
  const control = choices
    ? el("select", choices.map(([value, text]) => el("option", { value }, visible(text))))
    : el("input", { placeholder, spellcheck: false, ...(isNumber && { type: "number", min, max }) });
  control.ariaLabel = label;
  control.onchange = () => {
    onUse();
    change({ [name]: control.value === "" ? undefined : isNumber ? control.valueAsNumber : control.value });
  };
  return labelled(label, control);
}

function batchView({ fields, outputs, warnings }, { features, warnings: known }, values) {
  const isNew = ({ message }) => !known.some((each) => each.message === message);
  return [
    warnings.filter(isNew).map(({ code, message }) => notice(el("b", code), ": ", message)),
    fields.skipped > 0 && notice(`${plural(Number(fields.skipped), "fault")} skipped on the way to this batch.`),
    fields.size > 0 ? el("div.outputs", outputViews(outputs, features, packedOutput(values))) : el("p.quiet", "The batch is empty."),
  ];
}

export function batchCards(dataset, explain, leaving) {
  const nextLoad = latestOnly();
  const settings = settingsFor(dataset);
  // Filling a shuffle buffer can read gigabytes, so for large data the first batch waits to be asked for.
  let isWanted = dataset.isSmall;
  const want = () => (isWanted = true);
  const labels = new Map(settings.map((setting) => [setting.name, controlFor(setting, want)]));
  const [body, lines] = [el("div"), snippetCards()];

  function askButton(text, ...what) {
    const onclick = () => want() && preview(...what);
    return el("p", el("button", { onclick }, text));
  }

  async function preview(options, values) {
    if (!isWanted) return fill(body, askButton("Show a batch", options, values));
    const signal = AbortSignal.any([nextLoad(), leaving]);
    body.ariaBusy = "true";
    try {
      fill(body, batchView(await readBatch({ ...options, max_batches: 1 }, signal), dataset, values));
    } catch (error) {
      if (signal.aborted) return;
      fill(body, explain(error), mayPass(error) && askButton("Try again", options, values));
    }
    body.ariaBusy = "false";
  }

  const show = onChange(({ choice, values }) => {
    const options = streamOptions(dataset, choice, values);
    const outputs = dataset.features.filter(({ spec }) => spec);
    const printed = (values.crop && outputs.find(({ isImage }) => isImage)) || outputs[0];
    const raw = dataset.source.snapshot_path ? undefined : "records";
    lines.update(options, packedOutput(values) || (values.tokenizer && values.text) || (printed?.output ?? raw));
    preview(options, values);
  });

  const note = el("span.quiet", "the first that the lines below get");
  return {
    elements: [card("batch", "A batch", note, el("div.fields", [...labels.values()]), body), lines.element],
    update(choice, place) {
      const values = valuesOf(settings, place);
      for (const [name, label] of labels) {
        label.hidden = !(name in values);
        label.control.value = values[name] ?? "";
      }
      show({ choice, values });
    },
  };
}
