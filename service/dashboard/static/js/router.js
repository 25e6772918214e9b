// Shows the view for the address, and moves between addresses without reloading.
import { fill, h } from "./dom.js";

const main = document.querySelector("main");
let resolveView;
let leaving = new AbortController();
let shown = null;

/**
 * `resolve({path, query, signal})` gives `{title, section, content}`. `section` is the address of the
 * navigation link to mark, and `signal` aborts when the user leaves.
 */
export function start(resolve) {
  resolveView = resolve;
  addEventListener("popstate", () => (isShown(location) ? reveal() : refresh()));
  document.addEventListener("click", followLink);
  refresh();
}

export function navigate(address) {
  if (new URL(address, location).href !== location.href) history.pushState(null, "", address);
  return refresh();
}

/** Changes the address for a view that has updated itself. */
export function replaceAddress(address) {
  history.replaceState(null, "", address);
  shown = new URL(location);
}

export async function refresh() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const previous = shown;
  shown = new URL(location);
  main.ariaBusy = "true";
  const view = await resolveView({
    path: shown.pathname,
    query: Object.fromEntries(shown.searchParams),
    signal,
  });
  if (signal.aborted) return;

  document.title = `${view.title} · TorchKiln`;
  for (const link of document.querySelectorAll(".masthead nav a")) {
    link.ariaCurrent = link.pathname === view.section ? "page" : null;
  }
  const draw = () => fill(main, h("div.page", view.content));
  if (previous?.pathname === shown.pathname) {
    keepingPlace(draw);
  } else {
    draw();
    scrollTo(0, 0);
    if (previous) main.focus({ preventScroll: true });
  }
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

const isShown = ({ pathname, search }) => pathname === shown.pathname && search === shown.search;

function reveal() {
  const target = location.hash && document.getElementById(location.hash.slice(1));
  if (!target || target === main) return;
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView({ block: "center" });
  target.focus({ preventScroll: true });
}

function followLink(event) {
  const link = event.target.closest("a[href]");
  const modified = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (!link || modified || event.defaultPrevented || link.matches("[download], [rel=external]")) return;
  if (link.hash && isShown(link)) return;
  event.preventDefault();
  navigate(link.href);
}
