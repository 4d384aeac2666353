// The list of files at the side.

import { call } from "./api.js";
import { byId, el, fill, latestOnly, problem } from "./dom.js";
import { plural, size, visible } from "./format.js";
import { linkTo, onePattern, patternText } from "./place.js";

const SHARD = /^(.*)-(\d{5,9})(-of-\d{5,9}.*)$/s;
const MOST_ROWS = 500;
const nextLoad = latestOnly();

const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
const unglobbed = (text) => text.replace(/[*?[]/g, "[$&]");

/** The shards of one set become one entry, whose pattern is a glob. */
function datasetsOf({ path, folders, files, complete }) {
  const groups = Map.groupBy(files, (file) => {
    const [shard, stem, , rest] = SHARD.exec(baseName(file.path)) ?? [];
    return shard ? `${stem}/${rest}` : `/${file.path}`;
  });
  const names = [...folders, ...files.map((file) => file.path)].map(baseName);
  function globOf(members) {
    const [, stem, index, rest] = SHARD.exec(baseName(members[0].path));
    // `train-*` would take in `train-extra-00000-of-00004` too.
    const alike = names.filter((name) => name.startsWith(`${stem}-`) && name.endsWith(rest));
    const wildcard = complete && alike.length === members.length ? "*" : "?".repeat(index.length);
    return [path, `${unglobbed(stem)}-${wildcard}${unglobbed(rest)}`].filter(Boolean).join("/");
  }
  return [...groups.values()].map((members) => {
    const pattern = members.length > 1 ? globOf(members) : members[0].path;
    const bytes = members.reduce((sum, file) => sum + file.size, 0);
    return { pattern, note: [members.length > 1 && plural(members.length, "shard"), size(bytes)] };
  });
}

function crumbs({ folder, pattern }) {
  const names = folder ? folder.split("/") : [];
  const link = (name, depth) =>
    el("a", { href: linkTo({ folder: names.slice(0, depth).join("/"), pattern }) }, visible(name));
  return el("h2.crumbs", link("ROOT", 0), names.map((name, at) => [" / ", link(name, at + 1)]));
}

function rowsOf(listing, datasets, place) {
  const open = (pattern, label, note) =>
    el(
      "a.row.file",
      {
        href: linkTo({ ...place, pattern: onePattern(pattern) }),
        ariaCurrent: pattern === patternText(place.pattern) ? "page" : null,
      },
      el("span.name", visible(label)),
      el("span.quiet", note.filter(Boolean).join(" · ")),
    );
  const folders = listing.folders.map((folder) =>
    el("a.row.folder", { href: linkTo({ ...place, folder }) }, el("span.name", visible(baseName(folder)))),
  );
  return [
    (folders.length > 0 || datasets.length > 1) && open(listing.path || ".", "Everything here", []),
    ...folders,
    ...datasets.map(({ pattern, note }) => open(pattern, baseName(pattern), note)),
  ].filter(Boolean);
}

/** Returns the folder's one dataset, if it holds nothing else. */
export async function showFolder(place) {
  const signal = nextLoad();
  try {
    const listing = await call("v1/folder", { path: place.folder }, signal);
    const datasets = datasetsOf(listing);
    const rows = rowsOf(listing, datasets, place);
    fill(
      byId("folder"),
      crumbs(place),
      rows.length ? rows.slice(0, MOST_ROWS) : el("p.quiet", "This folder is empty."),
      (rows.length > MOST_ROWS || !listing.complete) &&
        el("p.quiet", "There is more here than is listed. Type a pattern to open it."),
      listing.unreadable.map((message) => problem({ message })),
    );
    return rows.length === 1 && datasets.length === 1 ? onePattern(datasets[0].pattern) : undefined;
  } catch (error) {
    if (!signal.aborted) fill(byId("folder"), crumbs(place), problem(error));
  }
}
