export const page = (id) => `/workbench/${encodeURIComponent(id)}`;
export const resource = (id, part = "") => `/v1/lowerings/${encodeURIComponent(id)}${part}`;
