// What is on show lives in the URL's fragment, so links, reloads and Back all work.
// A place has `folder`; `pattern` or `tfds`; `split` and `where`; the record `at`; and the batch's settings.

export function currentPlace() {
  try {
    const place = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    return { ...place, folder: typeof place.folder === "string" ? place.folder : "" };
  } catch {
    return { folder: "" };
  }
}

// JSON first, because it escapes the lone surrogates that stand for bytes which are not UTF-8.
export const linkTo = (place) => `#${encodeURIComponent(JSON.stringify(place))}`;

export const replacePlace = (place) => location.replace(linkTo(place));

/** Shows it even if the address stays the same, so that what failed is tried again. */
export function goTo(place) {
  if (linkTo(place) !== linkTo(currentPlace())) history.pushState(null, "", linkTo(place));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

export const change = (changes) => goTo({ ...currentPlace(), ...changes });

/** The server splits a string at commas, but never a list's items. */
export const onePattern = (pattern) => (pattern.includes(",") ? [pattern] : pattern);
export const patternText = (pattern) => [pattern].flat().join(",");
