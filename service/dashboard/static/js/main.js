// The table of views. A new one takes a line here, one in PAGES (routes.py) and perhaps a link in index.html.
import { ApiError, json } from "./api.js";
import { problem } from "./components/problem.js";
import { h } from "./dom.js";
import { isPassing } from "./live.js";
import { later, refresh, start } from "./router.js";
import { apiKey, forgetKey, signOut } from "./session.js";
import { compareView } from "./views/compare.js";
import { historyView } from "./views/history.js";
import { modelView, modelsView } from "./views/models.js";
import { newRunView } from "./views/new-run.js";
import { runView } from "./views/run/run.js";
import { runsView } from "./views/runs.js";
import { serveView } from "./views/serve.js";
import { signInView } from "./views/sign-in.js";
import { loweringView, workbenchView } from "./views/workbench/workbench.js";

const RETRY_MS = 3000;

const ROUTES = [
  { pattern: /^\/(runs)?$/, view: runsView, section: "/" },
  { pattern: /^\/new$/, view: newRunView, section: "/new" },
  { pattern: /^\/runs\/(?<id>[^/]+)(?<tab>\/diagnosis|\/ir)?$/, view: runView, section: "/" },
  { pattern: /^\/models$/, view: modelsView, section: "/models" },
  { pattern: /^\/models\/(?<name>[^/]+)$/, view: modelView, section: "/models" },
  { pattern: /^\/serve$/, view: serveView, section: "/models" },
  { pattern: /^\/history$/, view: historyView, section: "/history" },
  { pattern: /^\/compare$/, view: compareView, section: "/history" },
  { pattern: /^\/workbench$/, view: workbenchView, section: "/workbench" },
  { pattern: /^\/workbench\/(?<id>[^/]+)$/, view: loweringView, section: "/workbench" },
  {
    pattern: /./,
    view: () => failureView({ status: 404, error: "The dashboard has no page at this address." }),
  },
];

const signOutButton = document.getElementById("sign-out");
let health;

async function resolve({ path, query, signal }) {
  try {
    health ??= await json("/healthz", { signal });
    if (!health.auth) forgetKey();
    signOutButton.hidden = !apiKey();
    if (health.auth && !apiKey()) return signInView();
    const { pattern, view, section } = ROUTES.find((route) => route.pattern.test(path));
    return { section, ...(await view({ ...pattern.exec(path).groups, query, signal })) };
  } catch (error) {
    if (!(error instanceof ApiError) && !signal.aborted) reportError(error);
    if (isPassing(error)) later(refresh, RETRY_MS, signal);
    return error.status === 401 ? keyRefused() : failureView(error);
  }
}

function keyRefused() {
  health.auth = true;
  signOutButton.hidden = true;
  forgetKey();
  return signInView("The server's key has changed. Enter the new one.");
}

function failureView(error) {
  const missing = error.status === 404;
  const title = missing ? "Not found" : "This page could not be shown";
  const action = missing
    ? h("a.button", { href: "/" }, "See all runs")
    : h("button", { onclick: refresh }, "Try again");
  return { title, content: [h("h1.unseen", title), problem(title, error, action)] };
}

signOutButton.addEventListener("click", () => {
  signOut();
  refresh();
});
// Another tab has signed in or out.
addEventListener("storage", () => signOutButton.hidden === Boolean(apiKey()) && refresh());
start(resolve);
