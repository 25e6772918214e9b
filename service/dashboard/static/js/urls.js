// The addresses of views and of API resources.

// Behind a proxy, the server may be under a path of its own. Addresses are written without it.
export const PREFIX = document.querySelector("meta[name=root]").content.slice(0, -1);
export const prefixed = (address) => (address.startsWith("/") ? PREFIX + address : address);

/** `path` with those of `parameters` that have a value. */
export function url(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => ![null, undefined, ""].includes(value));
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const runPage = (id, part = "") => `/runs/${encodeURIComponent(id)}${part}`;
export const runResource = (id, part = "") => `/v1${runPage(id, part)}`;
export const historyPage = (name) => url("/history", { name });
export const comparePage = (a, b) => url("/compare", { a, b });
export const servePage = (parameters) => url("/serve", parameters);
export const modelPage = (name) => `/models/${encodeURIComponent(name)}`;
export const modelResource = (name) => `/v1${modelPage(name)}`;
