// The batch's settings: which there are for a dataset, and the stream options that they stand for.

const USUAL_MAX_ERRORS = 100;
const MOST_FILES_LISTED = 200;

const isTokens = ({ spec, section, max_len }) =>
  section === "features" &&
  max_len > 1 &&
  spec?.dtype === "int64" &&
  spec.kind === "ragged" &&
  !(spec.shape?.length || spec.row_lengths || spec.cast === "bool");

const isText = ({ spec, section, samples }) =>
  section === "features" && spec?.dtype === "string" && !spec.decode && !spec.row_lengths && typeof samples[0] === "string";

/** The fewest and the most frames that a feature has in a sampled record, if it can give clips. */
function framesOf({ spec, section, min_len, max_len, min_steps, max_steps }) {
  if (!spec || spec.row_lengths) return undefined;
  if (section !== "features") return spec.kind === "dense" && max_steps > 1 ? `${min_steps}-${max_steps}` : undefined;
  const width = (spec.shape ?? []).reduce((product, size) => product * size, 1);
  return spec.kind === "ragged" && max_len > width ? `${min_len / width}-${max_len / width}` : undefined;
}

const choicesOf = (features) => features.map(({ output }) => [output, output]);

/**
 * A setting has `choices`, each a [value, text]; or is a number from `min` to `max`; or else is text.
 * It counts only `when` that holds for the values before it.
 */
export function settingsFor({ features, fitting, schema, batched }) {
  const hasImages = features.some(({ isImage, spec }) => isImage && spec);
  const texts = choicesOf(features.filter(isText).toSorted((a, b) => b.samples[0].length - a.samples[0].length));
  const tokens = choicesOf(features.filter(isTokens));
  const framed = choicesOf(features.filter(framesOf));
  const packs = (values) => Boolean(packedOutput(values));
  const crops = [["", "unchanged"], ["center", "centre crop"], ["random", "random crop and flip"]];
  // The global shuffle needs plain files of records.
  const orders = [["", "buffer"], schema?.compressed === false && ["global", "global"], ["stored", "none"]].filter(Boolean);
  return [
    { name: "batch", label: "Batch size", usual: 2 ** Math.floor(Math.log2(fitting(16))), min: 1, max: 1024, when: () => !batched },
    { name: "order", label: "Shuffle", usual: "", choices: orders },
    { name: "seed", label: "Seed", min: 0, max: Number.MAX_SAFE_INTEGER },
    { name: "text", label: "Tokenize", usual: "", choices: [["", "nothing"], ...texts], when: () => texts.length > 0 },
    { name: "tokenizer", label: "Tokenizer", placeholder: "a tokenizer.json under ROOT", when: ({ text }) => Boolean(text) },
    { name: "pack", label: "Pack", usual: "", choices: [["", "nothing"], ...tokens], when: ({ tokenizer }) => tokens.length > 0 && !tokenizer },
    { name: "packText", label: "Pack the text", usual: "", choices: [["", "no"], ["yes", "yes"]], when: ({ tokenizer }) => Boolean(tokenizer) },
    { name: "length", label: "Row length", usual: 128, min: 1, max: 2 ** 17, when: packs },
    { name: "method", label: "Method", usual: "concat", choices: [["concat", "concat"], ["best_fit", "best_fit"]], when: packs },
    { name: "eos", label: "eos", placeholder: "none", min: 0, max: Number.MAX_SAFE_INTEGER, when: packs },
    { name: "clips", label: "Clips of", usual: "", choices: [["", "nothing"], ...framed], when: (values) => framed.length > 0 && !packs(values) },
    { name: "before", label: "Frames before", usual: 1, min: 0, max: 64, when: ({ clips }) => Boolean(clips) },
    { name: "after", label: "Frames after", usual: 0, min: 0, max: 64, when: ({ clips }) => Boolean(clips) },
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
    else if (max === undefined) values[name] = typeof given === "string" ? given.trim() : usual;
    else values[name] = Number.isFinite(given) ? Math.min(Math.max(Math.round(given), min), max) : usual;
  }
  return values;
}

/** The output that is packed, if any. */
export const packedOutput = ({ pack, packText, text }) => pack || (packText && text);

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

/** The chosen feature's clips, with those of the others that seem to have as many frames. */
function clipOptions({ features }, { clips, before, after, text, tokenizer }) {
  const frames = framesOf(features.find(({ output }) => output === clips));
  const around = Array.from({ length: before + 1 + after }, (_, at) => at - before);
  const alike = features.filter((feature) => framesOf(feature) === frames);
  return { offsets: Object.fromEntries(alike.map(({ output }) => [output, tokenizer && output === text ? 0 : around])) };
}

function featureOptions(dataset, values) {
  const { text, tokenizer, length, method, eos, crop, side } = values;
  const outputs = dataset.features.filter(({ spec }) => spec);
  const recipe = { size: [side, side], crop, ...(crop === "random" && { flip: true }) };
  function specOf({ output, spec, isImage, isMask, mode }) {
    if (tokenizer && output === text) return { dtype: "string", kind: "ragged", ...(spec.key && { key: spec.key }), decode: { tokenizer } };
    if (!crop || !isImage) return spec;
    const image = mode ?? spec.decode?.image ?? "rgb";
    return { ...spec, decode: { image, ...recipe, ...(isMask && image !== "index" && { interpolation: "nearest" }) } };
  }
  if (packedOutput(values)) {
    const packed = outputs.filter(({ output }) => output === packedOutput(values));
    const fitted = method === "best_fit" && { method, too_long: "split" };
    return { ...specsOf(packed, specOf), pack: { length, ...fitted, ...(eos !== undefined && { eos }) } };
  }
  const features = crop || tokenizer ? specsOf(outputs, specOf) : plainFeatures(dataset);
  // With no `features`, clips would leave out those of the whole episode.
  return values.clips ? { ...(dataset.source.tfds && { features: "auto" }), ...features, clips: clipOptions(dataset, values) } : features;
}

/** The paths of the files that a stream can get through, if some others must be left out and a list can do it. */
export function soundFiles({ source, files, schema }) {
  const sound = files.map(({ path }) => path).filter((path) => !Object.hasOwn(schema?.unskippable ?? {}, path));
  return source.file_pattern && sound.length > 0 && sound.length < Math.min(files.length, MOST_FILES_LISTED) && sound;
}

/** So that the lines run on data that is known to have faults, with room for as many as the sample suggests. */
function faultOptions(dataset) {
  const { damage, schema, bytes, warnings } = dataset;
  const faults = schema ? schema.statistics.other_records + schema.damaged_spots : 0;
  const room = faults && 2 * Math.ceil(faults * Math.max(bytes / schema.statistics.bytes, 1));
  const allow = [...new Set(warnings.filter(({ needs_allow }) => needs_allow).map(({ code }) => code))];
  return {
    ...(soundFiles(dataset) && { file_pattern: soundFiles(dataset) }),
    ...((damage || faults > 0) && { on_error: "skip" }),
    ...(room > USUAL_MAX_ERRORS && { max_errors: room }),
    ...(allow.length > 0 && { allow }),
  };
}

export function streamOptions(dataset, choice, values) {
  const { batch, order, seed } = values;
  return {
    ...choice,
    ...featureOptions(dataset, values),
    ...(order && { shuffle: order === "global" && order }),
    ...(seed !== undefined && { file_random_seed: seed }),
    ...faultOptions(dataset),
    ...(dataset.batched ? { batched: true } : { batch_size: batch }),
    num_epochs: 1,
  };
}
