// Shows a batch's outputs: decoded images as pictures, packed rows by segment, and the rest as values.

import { el, styled } from "./dom.js";
import { count, plural, share, visible } from "./format.js";
import { valueList, zoom } from "./values.js";

const MOST_PICTURES = 32;
const MOST_PACKED_ROWS = 16;
const MOST_ROWS = 3;
const MOST_VALUES = 1000;
const TOKENS_PER_SEGMENT = 200;
const COLOURS = 5;

const firstRows = (output, most) => [...Array(Math.min(output.rows, most)).keys()];
const rowsLeft = (output, most) => output.rows > most && el("span.quiet", `and ${count(output.rows - most)} more rows`);

/** The fewest digits that give this float32 back. */
function shortest(value) {
  for (let digits = 1; digits < 9; digits += 1) {
    if (Math.fround(value.toPrecision(digits)) === value) return Number(value.toPrecision(digits));
  }
  return Number(value.toPrecision(9));
}

/** As JSON would give them. */
function plainValues({ dtype, values }, start, stop) {
  return Array.from(values.slice(start, stop), (value) => {
    if (dtype === "string") return value();
    if (typeof value === "bigint") return value;
    if (!Number.isFinite(value)) return String(value);
    return values instanceof Float32Array ? shortest(value) : value;
  });
}

/** A mask's levels, and those that are not bytes, are stretched from the least to the greatest. */
function asBytes(levels, isMask) {
  if (levels instanceof Uint8Array && !isMask) return levels;
  const finite = levels.filter(Number.isFinite);
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  return Uint8ClampedArray.from(levels, (level) => (255 * (level - low)) / (high - low));
}

function canvasOf({ shape, values, isMask }, start) {
  const [height, width, channels] = shape.slice(-3);
  const levels = asBytes(values.subarray(start, start + height * width * channels), isMask);
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < height * width; pixel += 1) {
    for (let colour = 0; colour < 3; colour += 1) {
      image.data[4 * pixel + colour] = levels[channels * pixel + (channels > 1 ? colour : 0)];
    }
    image.data[4 * pixel + 3] = channels === 4 ? levels[4 * pixel + 3] : 255;
  }
  const canvas = el(height < 80 ? "canvas.tiny" : "canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** Of a clip, a line with all of its frames. Of a record with several frames, the first. */
function pictures(output, captionOf, isClip) {
  function figure(row, frame = 0) {
    const [first, stop] = output.range(row);
    const start = first + frame * output.shape.slice(-3).reduce((product, size) => product * size);
    if (start === stop) return el("figure.quiet", "none");
    const [height, width] = output.shape.slice(-3);
    const onclick = () => zoom(canvasOf(output, start), `Row ${row}, ${width} × ${height}`);
    const button = el("button.thumbnail", { onclick, ariaLabel: `Picture in row ${row}` }, canvasOf(output, start));
    return el("figure", button, captionOf(row) && el("figcaption.quiet", visible(captionOf(row))));
  }
  if (isClip) {
    const line = (row) => el("div.pictures", Array.from({ length: output.shape[1] }, (_, frame) => figure(row, frame)));
    return el("div.rows", firstRows(output, MOST_ROWS).map(line), rowsLeft(output, MOST_ROWS));
  }
  return el(
    "div.pictures",
    firstRows(output, MOST_PICTURES).map((row) => figure(row)),
    rowsLeft(output, MOST_PICTURES),
    output.shape.length > 4 && el("span.quiet", "each record's first frame"),
  );
}

function packedRows(output, segmentIds) {
  function rowView(row) {
    const [first, end] = output.range(row);
    const segments = [];
    for (let start = first, stop = first; start < end; start = stop) {
      const id = segmentIds[start];
      while (stop < end && segmentIds[stop] === id) stop += 1;
      const tokens = id ? plainValues(output, start, Math.min(stop, start + TOKENS_PER_SEGMENT)).join(" ") : "";
      const title = `${id ? `Segment ${id}` : "Padding"}, ${plural(stop - start, "token")}\n${tokens}`.trim();
      const segment = el(id ? `span.segment.colour-${id % COLOURS}` : "span.segment.padding", { title }, tokens);
      segments.push(styled(segment, { flexGrow: stop - start }));
    }
    return el("div.packed", segments);
  }
  const padding = segmentIds.reduce((sum, id) => sum + !id, 0);
  return el(
    "div.rows",
    firstRows(output, MOST_PACKED_ROWS).map(rowView),
    rowsLeft(output, MOST_PACKED_ROWS),
    el("span.quiet", `Each colour is a segment. Padding: ${share(padding, segmentIds.length)} of the batch.`),
  );
}

function plainRows(output, classNames) {
  const known = { numeric: output.dtype !== "string", classNames, plain: true };
  if (output.shape.length === 1) return valueList(plainValues(output, 0, output.rows), known);
  function rowView(row) {
    const [start, stop] = output.range(row);
    const most = known.numeric ? MOST_VALUES : MOST_PICTURES;
    const list = valueList(plainValues(output, start, Math.min(stop, start + most)), known);
    if (stop - start > most) list.append(el("span.quiet", `in the first ${count(most)} of ${count(stop - start)}`));
    return list;
  }
  return el("div.rows", firstRows(output, MOST_ROWS).map(rowView), rowsLeft(output, MOST_ROWS));
}

export function outputViews(outputs, features, pack) {
  const featureOf = new Map(features.map((feature) => [feature.output, feature]));
  const label = outputs.find(({ name, shape }) => shape.length === 1 && featureOf.get(name)?.classNames?.length);
  const captionOf = (row) => label && featureOf.get(label.name).classNames[label.values[row]];
  const isDecoded = ({ name, dtype }) => dtype !== "string" && Boolean(featureOf.get(name)?.isImage);
  const isClip = (output) => outputs.some(({ name }) => name === `${output.name}_is_pad`);
  function contents(output) {
    if (pack && output.name === pack) return packedRows(output, outputs.find(({ name }) => name === "segment_ids").values);
    if (isDecoded(output)) return pictures({ ...output, isMask: featureOf.get(output.name).isMask }, captionOf, isClip(output));
    return plainRows(output, featureOf.get(output.name)?.classNames);
  }
  const picturesFirst = outputs.toSorted((a, b) => isDecoded(b) - isDecoded(a));
  return picturesFirst.map((output) => {
    const shape = `${output.dtype} [${output.shape.map((size) => size ?? "ragged").join(", ")}]`;
    return el("div.output", el("div", el("div.name", visible(output.name)), el("div.shape.quiet", shape)), contents(output));
  });
}
