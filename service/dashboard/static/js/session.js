// What the browser keeps: the API key, and this tab's drafts. The key is never put in a URL or a cookie.

const KEY = "torchkiln.key";
// Signing out changes this in localStorage, which ends every tab's session, even one that is asleep.
const SESSION = "torchkiln.session";

const drafts = new Map();

export function apiKey() {
  if (sessionStorage.getItem(SESSION) !== localStorage.getItem(SESSION)) {
    drafts.clear();
    sessionStorage.clear();
    if (localStorage.getItem(SESSION)) sessionStorage.setItem(SESSION, localStorage.getItem(SESSION));
  }
  return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
}

export function signIn(key, { remember }) {
  (remember ? localStorage : sessionStorage).setItem(KEY, key);
}

/** For a key that the server no longer takes. Drafts stay. */
export function forgetKey() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

export function signOut() {
  forgetKey();
  localStorage.setItem(SESSION, Date.now());
}

/** What this tab stored under `name`, or null. It survives a reload, and ends at Sign out. */
export const recall = (name) => drafts.get(name) ?? JSON.parse(sessionStorage.getItem(`torchkiln.${name}`));

export function remember(name, value) {
  drafts.set(name, value);
  sessionStorage.removeItem(`torchkiln.${name}`);
  try {
    if (value !== null) sessionStorage.setItem(`torchkiln.${name}`, JSON.stringify(value));
  } catch {
    // Over the storage's quota, it lasts only until a reload.
  }
}
