// Reads a stream in the safetensors format, as docs/api.md lays it out.

const ARRAYS = {
  F64: ["float64", Float64Array],
  F32: ["float32", Float32Array],
  F16: ["float16", Uint16Array],
  BF16: ["bfloat16", Uint16Array],
  I64: ["int64", BigInt64Array],
  I32: ["int32", Int32Array],
  I16: ["int16", Int16Array],
  I8: ["int8", Int8Array],
  U64: ["uint64", BigUint64Array],
  U32: ["uint32", Uint32Array],
  U16: ["uint16", Uint16Array],
  U8: ["uint8", Uint8Array],
  BOOL: ["bool", Uint8Array],
};

function fromHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const size = exponent === 31 ? (fraction ? NaN : Infinity) : exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
  return bits >> 15 ? -size : size;
}

const WIDENED = {
  F16: (bits) => Float32Array.from(bits, fromHalf),
  BF16: (bits) => new Float32Array(Uint32Array.from(bits, (each) => each << 16).buffer),
};

/** Text, or `{b64}` where it is not UTF-8, as in JSON. */
function stringOf(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return { b64: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) };
  }
}

/** Gives a tensor by its name, as `{dtype, shape, values}`. A string's value is a function, since few are shown. */
function tensorsIn(header, data) {
  function numbers(name) {
    const { dtype, shape, data_offsets } = header[name];
    const [typeName, Values] = ARRAYS[dtype];
    const values = new Values(data.slice(...data_offsets));
    return { dtype: typeName, shape, values: WIDENED[dtype]?.(values) ?? values };
  }
  function strings(name) {
    const [sizes, bytes] = [numbers(`${name}:sizes`), numbers(`${name}:bytes`).values];
    let end = 0;
    const values = Array.from(sizes.values, (size) => {
      const own = bytes.subarray(end, (end += Number(size)));
      return () => stringOf(own);
    });
    return { dtype: "string", shape: sizes.shape, values };
  }
  return (name) => (Object.hasOwn(header, name) ? numbers(name) : strings(name));
}

/**
 * An output's tensor, with `kind`, `rows`, and `range(row)`, which gives where a record's values lie.
 * A ragged one's `shape` has null for each ragged level.
 */
function outputOf(name, kind, header, tensor) {
  const flat = tensor(kind === "dense" ? name : `${name}:values`);
  const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
  const [first, ...inner] = flat.shape;
  const stride = product(inner);
  if (kind === "ragged") {
    const levels = [];
    while (`${name}:row_splits:${levels.length}` in header) levels.push(tensor(`${name}:row_splits:${levels.length}`).values);
    const start = (row) => stride * levels.reduce((at, splits) => Number(splits[at]), row);
    const rows = levels[0].length - 1;
    return { ...flat, name, kind, rows, shape: [rows, ...levels.map(() => null), ...inner], range: (row) => [start(row), start(row + 1)] };
  }
  const lengths = kind === "padded" && tensor(`${name}:lengths`).values;
  const held = (row) => (lengths ? Math.min(Number(lengths[row]) * product(inner.slice(1)), stride) : stride);
  return { ...flat, name, kind, rows: first, range: (row) => [row * stride, row * stride + held(row)] };
}

/** Each message's `fields`, which are all strings, and its `outputs`. The page asks for no sparse ones. */
export function messagesIn(buffer) {
  const sizeAt = (at) => Number(new DataView(buffer).getBigUint64(at, true));
  const messages = [];
  for (let at = 0; at < buffer.byteLength; at += 8 + sizeAt(at)) {
    const dataStart = at + 16 + sizeAt(at + 8);
    const header = JSON.parse(new TextDecoder().decode(buffer.slice(at + 16, dataStart)));
    const tensor = tensorsIn(header, buffer.slice(dataStart, at + 8 + sizeAt(at)));
    const layout = Object.entries(JSON.parse(header.__metadata__.layout ?? "{}"));
    messages.push({ fields: header.__metadata__, outputs: layout.map(([name, kind]) => outputOf(name, kind, header, tensor)) });
  }
  return messages;
}
