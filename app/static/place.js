// What is on show lives in the URL's fragment, so links, reloads and Back all work.

export function currentPlace() {
  try {
    const { folder, pattern } = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    return { folder: typeof folder === "string" ? folder : "", pattern };
  } catch {
    return { folder: "" };
  }
}

// JSON first, because it escapes the lone surrogates that stand for bytes which are not UTF-8.
export const linkTo = (place) => `#${encodeURIComponent(JSON.stringify(place))}`;

/** The server splits a string at commas, but never a list's items. */
export const onePattern = (pattern) => (pattern.includes(",") ? [pattern] : pattern);
export const patternText = (pattern) => [pattern].flat().join(",");
