// What forms gain from a script: the reader's zone, and a rescue of what was typed.

import { OWN_ZONE } from "./times.js";

const JUST_SENT = 10_000;
const sentAt = new WeakMap();

export function prepareForms(root) {
  for (const zone of root.querySelectorAll("[data-own-zone]")) zone.defaultValue = OWN_ZONE;
  // A browser would refuse to send, and say nothing, for a bad entry in a part that is hidden.
  for (const form of root.querySelectorAll("form[method=post]")) form.noValidate = true;
}

document.addEventListener("submit", (event) => {
  const shown = [...event.target.elements].filter((one) => one.offsetParent);
  if (shown.every((one) => one.reportValidity())) sentAt.set(event.target, Date.now());
  else event.preventDefault();
});

const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};

// Called for a part of the page that is about to go, as when someone else has answered.
export function rescueTyped(part) {
  const boxes = part.querySelectorAll?.(".field:not(.zone) > :is(textarea, input)") ?? [];
  const typed = [...boxes].filter(({ form, value, defaultValue }) => {
    const isChanged = value !== defaultValue || "returned" in form.dataset;
    return value.trim() && isChanged && !(Date.now() - sentAt.get(form) < JUST_SENT);
  });
  if (!typed.length) return;
  const rows = typed.map((box) => {
    const label = element("dt", {}, box.parentNode.firstElementChild.firstChild.textContent);
    return element("div", {}, label, element("dd", { className: "text" }, box.value));
  });
  const words = element("p", {}, "The form is no longer open. This is what you had typed:");
  const list = element("dl", { className: "data" }, ...rows);
  const notice = element("div", { className: "notice warn unsent", role: "alert" }, words, list);
  document.getElementById("notices").append(notice);
  notice.scrollIntoView({ block: "nearest" });
}
