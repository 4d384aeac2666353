// Shows whatever the URL's fragment names.

import { forgetDataset, showDataset } from "./dataset.js";
import { byId, onChange } from "./dom.js";
import { markDataset, showFolder } from "./folder.js";
import { currentPlace, goTo, patternText } from "./place.js";
import { watchStreams } from "./streams.js";

const showPattern = onChange((pattern) => (byId("pattern").value = patternText(pattern)));
const listFolder = onChange(showFolder);

function show() {
  const place = currentPlace();
  if (!place.pattern && !place.tfds) listFolder.forget(); // going to a folder always lists it afresh
  showPattern(place.pattern);
  listFolder(place.folder);
  markDataset(place);
  showDataset(place);
}

byId("search").onsubmit = (event) => {
  event.preventDefault();
  forgetDataset(); // opening the same pattern again reads it afresh
  goTo({ folder: currentPlace().folder, pattern: byId("pattern").value });
};

addEventListener("hashchange", show);
show();
watchStreams();
