// Keeps the page up to date, by fetching it again and morphing its live parts.

import { element } from "./messages.js";
import { morph } from "./morph.js";
import { parsePage, request } from "./session.js";

const POLL_MS = 2000;
const OVERDUE_MS = 6000;
const GIVE_UP_MS = 60000;
const main = document.getElementById("main");
const started = new WeakSet();
const loadedFrom = new WeakMap();
let timer;
let inFlight;
let holds = 0;
let refreshedAt = Date.now();

export const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 8;

/** Fills a [data-load] element from its own URL, so that slow content does not delay the page. */
async function load(part) {
  const url = part.dataset.load;
  loadedFrom.set(part, url);
  const content = await request(url).then(
    (html) => parsePage(html).body.childNodes,
    (error) => [element("p", "notice bad", error.message)],
  );
  if (loadedFrom.get(part) === url) part.replaceChildren(...content);
}

/** Starts loading new or changed [data-load] elements, and scrolls new logs and those in `following` to their end. */
function settle(following) {
  for (const part of document.querySelectorAll("[data-load]")) if (loadedFrom.get(part) !== part.dataset.load) load(part);
  for (const box of document.querySelectorAll("[data-follows]")) {
    if (following.includes(box) || !started.has(box)) box.scrollTop = box.scrollHeight;
    started.add(box);
  }
}

function apply(page, selector) {
  const focused = document.activeElement;
  const following = [...document.querySelectorAll("[data-follows]")].filter(isAtEnd);
  for (const part of document.querySelectorAll(selector)) {
    const fresh = page.getElementById(part.id);
    if (fresh) morph(part, fresh);
  }
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  main.dataset.stamp = page.getElementById("main").dataset.stamp;
  settle(following);
  document.dispatchEvent(new Event("refreshed"));
}

function stop() {
  clearTimeout(timer);
  inFlight?.abort();
}

const hasLivePart = () => document.querySelector("[data-live]") !== null;
const refreshPeriods = () => [...document.querySelectorAll("[data-refresh]")].map((part) => Number(part.dataset.refresh)).filter(Boolean);

/** Refreshes the whole page if a [data-refresh] part has outlived its period. Otherwise polls the live parts. */
function renew() {
  if (refreshPeriods().some((seconds) => Date.now() - refreshedAt >= 1000 * seconds)) refresh();
  else if (hasLivePart()) refresh({ isPoll: true });
  else schedule();
}

function schedule() {
  clearTimeout(timer);
  if (!holds && !document.hidden && (hasLivePart() || refreshPeriods().length)) timer = setTimeout(renew, POLL_MS);
}

function warnStale(reason) {
  const textContent = `${reason} This page may be out of date, and keeps trying.`;
  Object.assign(document.getElementById("stale"), { textContent, hidden: false });
  document.dispatchEvent(new Event("stale"));
}

export async function refresh({ isPoll = false } = {}) {
  stop();
  const own = (inFlight = new AbortController());
  const signal = AbortSignal.any([own.signal, AbortSignal.timeout(GIVE_UP_MS)]);
  const overdue = setTimeout(() => warnStale("The server is not answering."), OVERDUE_MS);
  try {
    const page = parsePage(await request(location.href, { signal, headers: isPoll ? { "X-Poll": "1" } : {} }));
    if (isPoll && page.getElementById("main").dataset.stamp !== main.dataset.stamp) return await refresh();
    apply(page, isPoll ? "[data-live]" : "[data-live], [data-refresh]");
    if (!isPoll) refreshedAt = Date.now();
    document.getElementById("stale").hidden = true;
  } catch (error) {
    if (own.signal.aborted) return;
    if (error.status === 404) return location.reload(); // the error page says why the sandbox or template is gone
    warnStale(error.message);
  } finally {
    clearTimeout(overdue);
  }
  schedule();
}

/** Suspends polling until the returned function is called, or for so long that the server may have hung. */
export function holdPolls() {
  holds += 1;
  stop();
  let isHeld = true;
  const release = () => {
    if (isHeld) holds -= 1;
    isHeld = false;
    schedule();
  };
  setTimeout(() => isHeld && release(), OVERDUE_MS);
  return release;
}

/** Changes the page's query string and refreshes its content, without a full page load. */
export function showInPlace(url) {
  history.replaceState(null, "", url);
  document.dispatchEvent(new Event("query-changed"));
  return refresh();
}

if (main) {
  settle([]);
  schedule();
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden && !holds) renew();
  });
  // Reload a page restored from the back/forward cache, since it may have been left in the middle of an action.
  addEventListener("pageshow", (event) => event.persisted && location.reload());
}
