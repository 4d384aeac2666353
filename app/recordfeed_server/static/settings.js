// The batch's settings: which there are for a dataset, and the stream options that they stand for.

const USUAL_MAX_ERRORS = 100;

const isTokens = ({ spec, section, max_len }) =>
  section === "features" &&
  max_len > 1 &&
  spec?.dtype === "int64" &&
  spec.kind === "ragged" &&
  !(spec.shape?.length || spec.row_lengths || spec.cast === "bool");

/** Each has `choices`, as [value, text], or is a number from `min` to `max`. It counts only `when` that holds. */
export function settingsFor({ features, fitting }) {
  const hasImages = features.some(({ isImage, spec }) => isImage && spec);
  const tokens = features.filter(isTokens).map(({ output }) => [output, output]);
  const packs = ({ pack }) => Boolean(pack);
  const crops = [["", "unchanged"], ["center", "centre crop"], ["random", "random crop and flip"]];
  return [
    { name: "batch", label: "Batch size", usual: 2 ** Math.floor(Math.log2(fitting(16))), min: 1, max: 1024 },
    { name: "order", label: "Shuffle", usual: "", choices: [["", "buffer"], ["global", "global"], ["stored", "none"]] },
    { name: "seed", label: "Seed", min: 0, max: Number.MAX_SAFE_INTEGER },
    { name: "pack", label: "Pack", usual: "", choices: [["", "nothing"], ...tokens], when: () => tokens.length > 0 },
    { name: "length", label: "Row length", usual: 128, min: 1, max: 2 ** 17, when: packs },
    { name: "method", label: "Method", usual: "concat", choices: [["concat", "concat"], ["best_fit", "best_fit"]], when: packs },
    { name: "eos", label: "eos", min: 0, max: Number.MAX_SAFE_INTEGER, when: packs },
    { name: "crop", label: "Images", usual: "", choices: crops, when: (values) => hasImages && !packs(values) },
    { name: "side", label: "Image size", usual: 224, min: 1, max: 1024, when: ({ crop }) => Boolean(crop) },
  ];
}

/** The value of each setting that counts, whatever the address holds. */
export function valuesOf(settings, place) {
  const values = {};
  for (const { name, usual, choices, min, max, when } of settings) {
    if (when && !when(values)) continue;
    const given = place[name];
    if (choices) values[name] = choices.some(([value]) => value === given) ? given : usual;
    else values[name] = Number.isFinite(given) ? Math.min(Math.max(Math.round(given), min), max) : usual;
  }
  return values;
}

/** Without the fields that say what is the default. */
function shortened({ dtype, kind, shape, ...rest }) {
  const more = { ...(kind !== "dense" && { kind }), ...(shape?.length && { shape }), ...rest };
  return Object.keys(more).length ? { dtype, ...more } : dtype;
}

function specsOf(features, specOf) {
  const options = {};
  for (const [section, members] of Map.groupBy(features, (feature) => feature.section)) {
    options[section] = Object.fromEntries(members.map((feature) => [feature.output, shortened(specOf(feature))]));
  }
  return options;
}

/** `auto`, unless it would be refused for a feature that no spec fits. A TFDS folder needs neither. */
function plainFeatures({ source, features }) {
  const typed = features.filter(({ dtypes }) => dtypes.length);
  if (source.tfds) return {};
  if (typed.length && typed.every(({ spec }) => spec)) return { features: "auto" };
  const options = {};
  for (const { section, name, spec } of typed) if (spec) (options[section] ??= []).push(name);
  return options;
}

function featureOptions(dataset, { pack, length, method, eos, crop, side }) {
  const outputs = dataset.features.filter(({ spec }) => spec);
  if (pack) {
    const packed = outputs.filter((feature) => isTokens(feature) && feature.output === pack);
    const fitted = method === "best_fit" && { method, too_long: "split" };
    return { ...specsOf(packed, ({ spec }) => spec), pack: { length, ...fitted, ...(eos !== undefined && { eos }) } };
  }
  if (!crop) return plainFeatures(dataset);
  const recipe = { size: [side, side], crop, ...(crop === "random" && { flip: true }) };
  return specsOf(outputs, ({ spec, isImage }) =>
    isImage ? { ...spec, decode: { image: spec.decode?.image ?? "rgb", ...recipe } } : spec,
  );
}

/** So that the lines run on data that is known to have faults, with room for as many as the sample suggests. */
function errorOptions({ damage, schema, bytes }) {
  const others = schema?.statistics.other_records;
  if (!damage && !others) return {};
  const room = others ? 2 * Math.ceil(others * Math.max(bytes / schema.statistics.bytes, 1)) : 0;
  return { on_error: "skip", ...(room > USUAL_MAX_ERRORS && { max_errors: room }) };
}

export function streamOptions(dataset, choice, values) {
  const { batch, order, seed } = values;
  return {
    ...choice,
    ...featureOptions(dataset, values),
    ...(order && { shuffle: order === "global" && order }),
    ...(seed !== undefined && { file_random_seed: seed }),
    ...errorOptions(dataset),
    batch_size: batch,
    num_epochs: 1,
  };
}
