// Shows the view for the address, and moves between addresses without reloading.
import { fill, h } from "./dom.js";
import { PREFIX, prefixed } from "./urls.js";

const main = document.querySelector("main");
let resolveView;
let leaving = new AbortController();
let shown = null;
let drawnPath = null;

/**
 * `resolve({path, query, signal})` gives `{title, section, content, target}`. `section` is the address of
 * the navigation link to mark, `target` an element to scroll to on arrival, and `signal` aborts when the user leaves.
 */
export function start(resolve) {
  resolveView = resolve;
  addEventListener("popstate", () => (isShown(location) ? reveal() : refresh()));
  document.addEventListener("click", ignoreSecondClick, { capture: true });
  document.addEventListener("click", followLink);
  // A page that Back restores from memory must not show what it held, since the user may have signed out.
  addEventListener("pagehide", () => (leaving.abort(), fill(main)));
  addEventListener("pageshow", ({ persisted }) => persisted && refresh());
  refresh();
}

/** With `replace`, Back does not return to the present address. */
export function navigate(address, { replace = false } = {}) {
  const stays = replace || new URL(prefixed(address), location).href === location.href;
  history[stays ? "replaceState" : "pushState"](null, "", prefixed(address));
  return refresh();
}

/** Changes the address for a view that has updated itself. */
export function replaceAddress(address) {
  history.replaceState(null, "", prefixed(address));
  shown = new URL(location);
}

export async function refresh() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  shown = new URL(location);
  main.ariaBusy = "true";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  const view = await resolveView({
    path: ownPath(shown),
    query: Object.fromEntries(shown.searchParams),
    signal,
  });
  if (signal.aborted) return;

  document.title = `${view.title} · TorchKiln`;
  for (const link of document.querySelectorAll(".masthead nav a")) {
    link.ariaCurrent = ownPath(link) === view.section ? "page" : null;
  }
  const draw = () => fill(main, h("div.page", view.content));
  if (drawnPath === shown.pathname) {
    keepingPlace(draw);
  } else {
    draw();
    scrollTo(0, 0);
    if (drawnPath) main.focus({ preventScroll: true });
    if (view.target) reveal(view.target);
  }
  drawnPath = shown.pathname;
  main.ariaBusy = "false";
  main.querySelector("[autofocus]")?.focus();
  reveal();
}

/** Redraws part of the page, then puts the scroll and the focus back where they were. */
export function keepingPlace(redraw) {
  const identity = (element) =>
    [element.tagName, element.dataset.key ?? element.name, element.textContent].join();
  const focused = document.activeElement;
  const top = scrollY;
  redraw();
  scrollTo(0, top);
  if (focused.isConnected) return;
  const controls = [...main.querySelectorAll("a, button, input, select")];
  (controls.find((control) => identity(control) === identity(focused)) ?? main).focus({
    preventScroll: true,
  });
}

/** Calls `action` after a pause, unless the user has left the view by then. */
export function later(action, ms, signal) {
  return setTimeout(() => signal.aborted || action(), ms);
}

/** An address's path, without the server's prefix or a last slash. */
const ownPath = ({ pathname }) =>
  `${pathname}/`.replace(new RegExp(`^${PREFIX}/`), "/").replace(/\/+$/, "") || "/";

const isShown = ({ pathname, search }) => pathname === shown.pathname && search === shown.search;

function reveal(target = location.hash && document.getElementById(location.hash.slice(1))) {
  if (!target || target === main) return;
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView({ block: "center" });
  target.focus({ preventScroll: true });
}

/** By the second click of a double click, another button may lie under the pointer. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest(":is(main, dialog) :is(a, button)")) return;
  event.preventDefault();
  event.stopPropagation();
}

function followLink(event) {
  const link = event.target.closest("a[href]");
  const modified = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (!link || modified || event.defaultPrevented || link.matches("[download], [rel=external]")) return;
  if (link.hash && isShown(link)) return;
  event.preventDefault();
  navigate(link.href);
}
