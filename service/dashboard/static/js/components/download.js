import { request } from "../api.js";
import { h } from "../dom.js";
import { apiKey } from "../session.js";
import { attempt } from "./dialog.js";
import { icon } from "./icon.js";

const BLOB_LIFETIME_MS = 60_000;

/** A link to a file of the API. A browser sends no key with a link, so with a key the file is fetched first. */
export function download(label, href, filename) {
  const fetchWithKey = attempt("The download failed", async (event) => {
    if (!apiKey()) return;
    event.preventDefault();
    const blob = URL.createObjectURL(await (await request(href)).blob());
    h("a", { href: blob, download: filename }).click();
    setTimeout(() => URL.revokeObjectURL(blob), BLOB_LIFETIME_MS);
  });
  return h("a.button", { href, download: filename, onclick: fetchWithKey }, icon("download"), label);
}
