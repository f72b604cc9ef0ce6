// Everything works without scripts. These keep a page fresh, and put times in the reader's zone.

import { prepareForms } from "./forms.js";
import { keepFresh } from "./live.js";
import { localize, offerZones } from "./times.js";

// Not scrollIntoView, which on a narrow screen would also move the page away from the entry's form.
const chosen = document.querySelector("#entries > [aria-current]");
if (chosen) {
  const list = chosen.parentNode;
  list.scrollTop = chosen.offsetTop - list.offsetTop - (list.clientHeight - chosen.offsetHeight) / 2;
}

function prepare(root) {
  localize(root);
  prepareForms(root);
}

prepare(document);
offerZones();
await keepFresh(prepare);
