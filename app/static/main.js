// Shows whatever the URL's fragment names.

import { showDataset } from "./dataset.js";
import { byId } from "./dom.js";
import { showFolder } from "./folder.js";
import { currentPlace, linkTo, patternText } from "./place.js";
import { watchStreams } from "./streams.js";

let shown = null;

async function show() {
  const place = currentPlace();
  if (JSON.stringify(place.pattern) !== shown) {
    shown = JSON.stringify(place.pattern);
    byId("pattern").value = patternText(place.pattern);
    showDataset(place.pattern);
  }
  const only = await showFolder(place);
  if (only && !place.pattern) location.replace(linkTo({ ...place, pattern: only }));
}

byId("search").onsubmit = (event) => {
  event.preventDefault();
  const link = linkTo({ ...currentPlace(), pattern: byId("pattern").value });
  shown = null; // opening the same pattern again reads it afresh
  history.pushState(null, "", link);
  show();
};

addEventListener("hashchange", show);
show();
watchStreams();
