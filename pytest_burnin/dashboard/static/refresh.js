// Keeps the page current, and says so when it cannot: a wall must not show old news as new.
"use strict";

const EVERY_MS = 5000;
const PATIENCE_MS = 30000;
const banner = document.getElementById("stale");
let freshAt = Date.now();
let problem = "";

function warn() {
  const isStale = Boolean(problem) || Date.now() - freshAt > PATIENCE_MS;
  const asOf = document.getElementById("as-of").textContent;
  const words = `STALE: this is how things stood at ${asOf}. ${problem || "Waiting for the server."}`;
  if (isStale && banner.textContent !== words) banner.textContent = words;
  banner.hidden = !isStale;
  document.body.classList.toggle("is-stale", isStale);
}

// Changing only what differs keeps the scroll position, the focus, selected text and pictures.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((node, at) => (olds[at] ? patch(olds[at], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

function show(page) {
  for (const details of document.querySelectorAll("details[id]")) {
    page.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  patch(document.getElementById("page"), page.getElementById("page"));
  document.title = page.title;
}

async function refresh() {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch(location.href, { cache: "no-store", signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && page.getElementById("page")) {
      show(page);
      [freshAt, problem] = [Date.now(), ""];
    } else {
      problem = page.getElementById("problem")?.textContent ?? `The server answered ${response.status}.`;
    }
  } catch {
    problem = "The server cannot be reached.";
  }
  warn();
  setTimeout(refresh, EVERY_MS);
}

setTimeout(refresh, EVERY_MS);
setInterval(warn, 1000);
