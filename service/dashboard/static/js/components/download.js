import { request } from "../api.js";
import { h } from "../dom.js";
import { apiKey } from "../session.js";
import { attempt } from "./dialog.js";
import { icon } from "./icon.js";

const BLOB_LIFETIME_MS = 60_000;

/**
 * A link to a file of the API. It is requested first, since a browser hides why a download was refused.
 * A browser sends no key with a link, so with a key the file is saved from that reply.
 */
export function download(label, href, filename) {
  const save = (address) => h("a", { href: address, download: filename }).click();
  const onclick = attempt("The download failed", async () => {
    const response = await request(href);
    if (!apiKey()) return response.body.cancel().then(() => save(href));
    const blob = URL.createObjectURL(await response.blob());
    save(blob);
    setTimeout(() => URL.revokeObjectURL(blob), BLOB_LIFETIME_MS);
  });
  return h("a.button", { href, download: filename, onclick }, icon("download"), label);
}
