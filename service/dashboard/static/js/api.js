// Calls the public REST API, and turns every failure into the API's own error shape.
import { apiKey } from "./session.js";
import { prefixed } from "./urls.js";

export class ApiError extends Error {
  constructor(status, { error, code, stage, hint }) {
    super(error);
    Object.assign(this, { status, error, code, stage, hint });
  }
}

const unreachable = () =>
  new ApiError(0, {
    error: "The server did not answer.",
    hint: "Check that it is still running, then try again.",
  });

function refusal(status, body) {
  try {
    return new ApiError(status, JSON.parse(body));
  } catch {
    const hint = "A proxy in front of the service may have refused the request.";
    return new ApiError(status, { error: `The server answered with status ${status}.`, hint });
  }
}

const authorization = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

function cutOff(error) {
  throw error.name === "AbortError" ? error : unreachable();
}

export async function request(path, { key = apiKey(), ...options } = {}) {
  const response = await fetch(prefixed(path), { ...options, headers: authorization(key) }).catch(cutOff);
  if (!response.ok) throw refusal(response.status, await response.text().catch(cutOff));
  return response;
}

export const text = async (path, options) => (await request(path, options)).text().catch(cutOff);

const LONG_INTEGER = /[:,[]-?\d{16,}[,\]}]/;

/** An integer that a double would round, as int64 outputs can be, stays a string of its digits. */
const keepDigits = (_, value, context) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
    ? context.source
    : value;

export async function json(path, options) {
  const body = await text(path, options);
  return JSON.parse(body, LONG_INTEGER.test(body) ? keepDigits : undefined);
}

/** Posts files and options as a form. XMLHttpRequest, because fetch cannot report how much has been sent. */
export function upload(path, files, options, { method = "POST", onProgress = () => {}, signal }) {
  const form = new FormData();
  form.set("options", JSON.stringify(options));
  for (const [part, file] of Object.entries(files)) if (file) form.set(part, file);
  const hint = "Check the connection. A folder, or a file that changed after it was chosen, cannot be sent.";
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const post = new XMLHttpRequest();
    post.open(method, prefixed(path));
    for (const header of Object.entries(authorization(apiKey()))) post.setRequestHeader(...header);
    post.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    post.onload = () =>
      post.status < 300 ? resolve(JSON.parse(post.response)) : reject(refusal(post.status, post.response));
    post.onerror = () => reject(new ApiError(0, { error: "The upload did not get through.", hint }));
    post.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => post.abort());
    post.send(form);
  });
}
