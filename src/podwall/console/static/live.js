// Keeps a page fresh: fetches it again and changes only what differs, so that whatever a person
// has typed, opened or selected stays. Polling holds no connection, of which a browser has six.

const PAUSE = 1000;
const PATIENCE = 30_000;

const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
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
  for (const gone of [...unmatched.values()].flat()) gone.remove();
  let place = old.firstChild;
  for (const node of wanted) {
    if (node === place) place = place.nextSibling;
    else old.insertBefore(node, place);
  }
}

async function refresh() {
  const signal = AbortSignal.timeout(PATIENCE);
  const response = await fetch(document.body.dataset.live, { signal });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  patch(document.body, page.body);
}

// Not scrollIntoView, which on a narrow screen would also move the page away from the entry's form.
const chosen = document.querySelector("#entries > [aria-current]");
if (chosen) {
  const list = chosen.parentNode;
  list.scrollTop = chosen.offsetTop - list.offsetTop - (list.clientHeight - chosen.offsetHeight) / 2;
}

let pause = PAUSE;
while (document.body.dataset.live) {
  await new Promise((resume) => setTimeout(resume, pause));
  if (document.hidden) continue;
  const began = performance.now();
  const isFresh = await refresh().then(() => true, () => false);
  document.documentElement.classList.toggle("stale", !isFresh);
  // A page that is slow to make must not keep its server busy.
  pause = Math.max(PAUSE, 4 * (performance.now() - began));
}
