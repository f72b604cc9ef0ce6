// The server writes times in UTC. Here they are put in the reader's zone, with UTC in the tooltip.

export const OWN_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;
const CHOICE = "podwall_utc=1";

const zone = () => (document.cookie.includes(CHOICE) ? "UTC" : OWN_ZONE);
// Swedish dates are those of ISO 8601.
const digits = (moment, timeZone) => moment.toLocaleString("sv-SE", { timeZone });

export function localize(root) {
  const names = new Intl.DateTimeFormat("en-GB", { timeZone: zone(), timeZoneName: "short" });
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const name = names.formatToParts(moment).at(-1).value;
    const [own, utc] = [`${digits(moment, zone())} ${name}`, `${digits(moment, "UTC")} UTC`];
    if ("absolute" in time.dataset) time.textContent = own;
    else time.title = own === utc ? utc : `${own}\n${utc}`;
  }
  // A filter's time is typed in the reader's zone, and sent in UTC.
  for (const input of root.querySelectorAll("input[data-utc]")) {
    if (input.dataset.utc) input.defaultValue = digits(new Date(input.dataset.utc), OWN_ZONE).slice(0, 16).replace(" ", "T");
    input.parentNode.querySelector(".zone-name").textContent = OWN_ZONE;
  }
}

export function offerZones() {
  document.addEventListener("formdata", ({ target, formData }) => {
    for (const input of target.querySelectorAll("input[data-utc]")) {
      if (input.value) formData.set(input.name, `${new Date(input.value).toISOString().slice(0, 16)}Z`);
    }
  });
  const place = document.getElementById("zone");
  if (!place || OWN_ZONE === "UTC") return;
  const [words, button] = [new Text(), document.createElement("button")];
  const label = () => {
    words.data = `Times are in ${zone()}. `;
    button.textContent = `Show ${zone() === "UTC" ? OWN_ZONE : "UTC"}`;
  };
  button.onclick = () => {
    document.cookie = `${CHOICE}; path=/; max-age=${zone() === "UTC" ? 0 : 365 * 86_400}`;
    label();
    localize(document);
  };
  label();
  place.replaceChildren(words, button);
}
