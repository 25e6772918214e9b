// Shell commands: to repeat a run from any machine with no local file, and to serve and call a model.
import { apiKey } from "./session.js";
import { prefixed, runResource } from "./urls.js";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

/** JSON in printable ASCII, so that a name cannot hide part of the command or steer a terminal. */
const plainJson = (value) =>
  JSON.stringify(value).replace(
    /[^ -~]/g,
    (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

function curl(path, ...flags) {
  const authorization = apiKey() ? ['-H "Authorization: Bearer $TORCHKILN_API_KEY"'] : [];
  return ["curl -sS", ...authorization, ...flags, quoted(location.origin + prefixed(path))].join(" \\\n  ");
}

export const repeatCommand = (run) =>
  curl(runResource(run.id, "/repeat"), `--form-string 'options={"wait": true}'`);

export const serveCommand = () => curl("/v1/models/NAME", "-X PUT -F model=@model.pt2");

const INLINE_ELEMENTS = 64;
const FILL_WITH_ZEROS = `import json, math, sys
inputs = json.loads(sys.argv[1])
for each in inputs: each["data"] *= math.prod(each["shape"])
print(json.dumps({"inputs": inputs}))`;

/** A request of zeros, at sizes that the model takes. Python writes it where they are many. */
export function inferCommand({ name, inputs, smallest_shapes: smallest }) {
  const size = (shape) => shape.reduce((product, each) => product * each, 1);
  const sized = inputs.map(({ name, datatype, shape }) => ({
    name,
    datatype,
    shape: smallest[name] ?? shape.map(Math.abs),
    data: [datatype === "BOOL" ? false : 0],
  }));
  const path = `/v2/models/${encodeURIComponent(name)}/infer`;
  if (sized.some(({ shape }) => size(shape) > INLINE_ELEMENTS))
    return `python3 -c ${quoted(FILL_WITH_ZEROS)} ${quoted(plainJson(sized))} |\n${curl(path, "--data-binary @-")}`;
  const filled = sized.map((input) => ({ ...input, data: Array(size(input.shape)).fill(input.data[0]) }));
  return curl(path, `--data-raw ${quoted(plainJson({ inputs: filled }))}`);
}
