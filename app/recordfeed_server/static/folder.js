// The list of files at the side.

import { call, mayPass } from "./api.js";
import { byId, el, fill, latestOnly, problem } from "./dom.js";
import { plural, size, visible } from "./format.js";
import { currentPlace, linkTo, onePattern, replacePlace } from "./place.js";

const SHARD = /^(.*)-(\d{5,9})(-of-\d{5,9}.*)$/s;
const RETRY_MILLISECONDS = 2000;
const nextLoad = latestOnly();

const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
const unglobbed = (text) => text.replace(/[*?[]/g, "[$&]");

/** The shards of one set become one entry, whose pattern is a glob. */
function datasetsOf({ path, folders, files, complete }) {
  const groups = Map.groupBy(files.filter((file) => !file.side), (file) => {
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

function crumbs(folder) {
  const names = folder ? folder.split("/") : [];
  const link = (name, depth) => el("a", { href: linkTo({ folder: names.slice(0, depth).join("/") }) }, visible(name));
  return el("h2.crumbs", link("ROOT", 0), names.map((name, at) => [" / ", link(name, at + 1)]));
}

const row = (kind, place, label, ...note) =>
  el(
    `a.row.${kind}`,
    { href: linkTo(place), tabIndex: -1 },
    el("span.name", visible(label)),
    note.some(Boolean) && el("span.quiet", note.filter(Boolean).join(" · ")),
  );

/** The rows, and the place that opens by itself: the folder's TFDS dataset, or else its only one. */
function rowsOf(listing, folder) {
  const datasets = datasetsOf(listing);
  const whole = listing.path || ".";
  const tfds = listing.tfds.includes(listing.path) && { folder, tfds: whole };
  const placeOf = (pattern) => ({ folder, pattern: onePattern(pattern) });
  if (listing.snapshot) return { rows: [row("file", placeOf(whole), "This snapshot")], only: placeOf(whole) };
  const isAlone = datasets.length === 1 && !listing.folders.length;
  const isEmpty = !datasets.length && !listing.folders.length;
  const rows = [
    tfds ? row("file", tfds, "This TFDS dataset") : !isAlone && !isEmpty && row("file", placeOf(whole), "Everything here"),
    listing.folders.map((path) => row("folder", { folder: path }, baseName(path), listing.tfds.includes(path) && "TFDS")),
    datasets.map(({ pattern, note }) => row("file", placeOf(pattern), baseName(pattern), ...note)),
  ];
  return { rows: rows.flat().filter(Boolean), only: tfds || (isAlone && placeOf(datasets[0].pattern)) };
}

/** They can be opened, since a file of records may have any name. */
function sideFiles(listing, folder) {
  const link = ({ path }) => el("a.name", { href: linkTo({ folder, pattern: onePattern(path) }) }, visible(baseName(path)));
  const links = listing.files.filter((file) => file.side).map(link);
  return links.length > 0 && el("details.side", el("summary.quiet", plural(links.length, "other file")), links);
}

const shownRows = () => [...byId("folder").querySelectorAll(".row")];

/** The list is one stop for Tab, however long it is, and the arrow keys move within it. */
function makeTabStop(chosen) {
  for (const each of byId("folder").querySelectorAll('.row[tabindex="0"]')) each.tabIndex = -1;
  if (chosen) chosen.tabIndex = 0;
}

byId("folder").addEventListener("focusin", ({ target }) => target.matches(".row") && makeTabStop(target));
byId("folder").onkeydown = (event) => {
  const rows = shownRows();
  const at = rows.indexOf(event.target);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: rows.length - 1 }[event.key];
  if (at < 0 || to === undefined) return;
  event.preventDefault();
  rows[to]?.focus();
};

/** Leaves the rows in place, and so the keyboard's focus too. */
export function markDataset({ folder, pattern, tfds }) {
  const rows = shownRows();
  const link = linkTo({ folder, pattern, tfds });
  for (const each of rows) each.ariaCurrent = each.getAttribute("href") === link ? "page" : null;
  makeTabStop(rows.find((each) => each.ariaCurrent) ?? rows[0]);
}

export async function showFolder(folder) {
  const signal = nextLoad();
  const list = byId("folder");
  try {
    const listing = await call("v1/folder", { path: folder }, signal);
    const { rows, only } = rowsOf(listing, folder);
    const hadFocus = list.contains(document.activeElement);
    fill(
      list,
      crumbs(folder),
      rows.length ? rows : el("p.quiet", "This folder holds no record files."),
      !listing.complete && el("p.quiet", "There is more here than is listed. Type a pattern to open it."),
      !listing.snapshot && sideFiles(listing, folder),
      listing.unreadable.map((message) => problem({ message })),
    ).scrollTop = 0;
    const place = currentPlace();
    markDataset(place);
    if (hadFocus) (rows[0] ?? list.querySelector(".crumbs a:last-child")).focus();
    if (only && !place.pattern && !place.tfds) replacePlace(only);
  } catch (error) {
    if (signal.aborted) return;
    fill(list, crumbs(folder), problem(error));
    if (mayPass(error)) setTimeout(() => signal.aborted || showFolder(folder), RETRY_MILLISECONDS);
  }
}
