// Starts runs: from files, from a bundled example, or again from an earlier run.
import { json, upload } from "./api.js";
import { runResource } from "./urls.js";

const queued = (options) => ({ ...options, wait: false });

export const submitExample = (name, options, signal) =>
  json(`/v1/examples/${encodeURIComponent(name)}/runs`, {
    method: "POST",
    body: JSON.stringify(queued(options)),
    signal,
  });

export const submitFiles = (files, options, transfer) => upload("/v1/runs", files, queued(options), transfer);

/** `files` and `options` take the place of the run's own. */
export const submitAgain = (run, transfer, files = {}, options = {}) =>
  upload(runResource(run.id, "/repeat"), files, queued(options), transfer);
