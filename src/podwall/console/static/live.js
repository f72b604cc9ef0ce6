// Keeps a page fresh: fetches it again and changes only what differs, so that whatever a person
// has typed, opened or selected stays. Polling holds no connection, of which a browser has six.

import { rescueTyped } from "./forms.js";

const PAUSE = 1000;
const PATIENCE = 30_000;
// A control keeps its text, its size and its hidden values for as long as its form is the same.
const FIXED = "input, select, textarea, [data-fixed]";
const KEPT = ["open", "data-returned"];

const keyOf = (node) =>
  [node.nodeName, ...["id", "name", "data-key"].map((name) => node.getAttribute?.(name))].join(" ");

function patch(old, fresh) {
  if (old.matches?.(FIXED) || old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (KEPT.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// Blank text is dropped and put in anew, so that it never makes an element move and lose the focus.
function patchChildren(old, fresh) {
  const isBlank = (node) => node.nodeType === Node.TEXT_NODE && !node.nodeValue.trim();
  const unmatched = Map.groupBy(old.childNodes, (node) => !isBlank(node) && keyOf(node));
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = isBlank(node) ? null : unmatched.get(keyOf(node))?.shift();
    if (kept) patch(kept, node);
    return kept ?? node;
  });
  for (const gone of [...unmatched.values()].flat()) {
    rescueTyped(gone);
    gone.remove();
  }
  let place = old.firstChild;
  for (const node of wanted) {
    if (node === place) place = place.nextSibling;
    else old.insertBefore(node, place);
  }
}

// Returns why the page could not be refreshed, if it could not.
async function refresh(prepare) {
  const options = { headers: { "x-podwall-refresh": "1" }, signal: AbortSignal.timeout(PATIENCE) };
  const response = await fetch(document.body.dataset.live, options);
  if (response.status === 401) return "You are signed out. Send your form or reload, to sign in.";
  if (response.status === 404) return "What it shows is no longer there.";
  if (!response.ok || response.redirected) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  prepare(page);
  patch(document.body, page.body);
}

export async function keepFresh(prepare) {
  let pause = PAUSE;
  while (document.body.dataset.live) {
    await new Promise((resume) => setTimeout(resume, pause));
    if (document.hidden) continue;
    const began = performance.now();
    const cause = await refresh(prepare).catch(() => "Out of touch with the server.");
    const [notice, words] = [document.getElementById("stale"), `This page is not live. ${cause}`];
    if (cause && notice.textContent !== words) notice.textContent = words;
    notice.hidden = !cause;
    document.documentElement.classList.toggle("stale", Boolean(cause));
    // A page that is slow to make must not keep its server busy.
    pause = Math.max(PAUSE, 4 * (performance.now() - began));
  }
}
