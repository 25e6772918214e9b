// Keeps the API key: for this tab, or on this device if the user asks. It is never put in a URL or a cookie.

const STORAGE_KEY = "torchkiln.key";

export const apiKey = () => sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY);

export function signIn(key, { remember }) {
  (remember ? localStorage : sessionStorage).setItem(STORAGE_KEY, key);
}

export function signOut() {
  sessionStorage.removeItem(STORAGE_KEY);
  localStorage.removeItem(STORAGE_KEY);
}
