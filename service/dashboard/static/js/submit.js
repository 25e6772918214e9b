// Starts runs: from files, from a bundled example, or again from an earlier run.
import { json, request, upload } from "./api.js";
import { runResource } from "./urls.js";

const queued = (options) => JSON.stringify({ ...options, wait: false });

export const exampleRuns = (name) => `/v1/examples/${encodeURIComponent(name)}/runs`;

export const submitExample = (name, options, signal) =>
  json(exampleRuns(name), { method: "POST", body: queued(options), signal });

export function submitFiles({ model, inputs }, options, transfer) {
  const form = new FormData();
  form.set("options", queued(options));
  if (model) form.set("model", model);
  if (inputs) form.set("inputs", inputs);
  return upload("/v1/runs", form, transfer);
}

/** The options that repeat `run` on the model that the server already holds. */
export function repeatOptions(run) {
  const options = { ...run.options, wait: undefined };
  return run.example ? options : { ...options, name: run.name, model_id: run.model.id };
}

export async function submitAgain(run, signal) {
  if (run.example) return submitExample(run.example, repeatOptions(run), signal);
  const stored = run.inputs_filename && (await request(runResource(run.id, "/inputs"), { signal }));
  const inputs = stored && new File([await stored.blob()], run.inputs_filename);
  return submitFiles({ inputs }, repeatOptions(run), { signal });
}
