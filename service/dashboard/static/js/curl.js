// Shell commands: to repeat a run from any machine with no local file, and to serve and call a model.
import { apiKey } from "./session.js";
import { exampleRuns, repeatOptions } from "./submit.js";
import { runResource } from "./urls.js";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

/** JSON in printable ASCII, so that a name cannot hide part of the command or steer a terminal. */
const plainJson = (value) =>
  JSON.stringify(value).replace(
    /[^ -~]/g,
    (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

function curl(path, ...flags) {
  const authorization = apiKey() ? ['-H "Authorization: Bearer $TORCHKILN_API_KEY"'] : [];
  return ["curl -sS", ...authorization, ...flags, quoted(location.origin + path)].join(" \\\n  ");
}

export function repeatCommand(run) {
  const options = plainJson(repeatOptions(run));
  if (run.example)
    return curl(
      exampleRuns(run.example),
      "-H 'Content-Type: application/json'",
      `--data-raw ${quoted(options)}`,
    );
  // Unlike -F, --form-string gives no meaning to @, < or ;type= in the value.
  const form = `--form-string ${quoted(`options=${options}`)}`;
  if (!run.inputs_filename) return curl("/v1/runs", form);
  return `${curl(runResource(run.id, "/inputs"))} |\n${curl("/v1/runs", "-F 'inputs=@-;filename=inputs'", form)}`;
}

export const serveCommand = () => curl("/v1/models/NAME", "-X PUT -F model=@model.pt2");

const INLINE_ELEMENTS = 64;

/** With zeros for inputs where they are few, and else with a file to be written. */
export function inferCommand({ name, inputs }) {
  const sized = inputs.map((input) => ({ ...input, shape: input.shape.map(Math.abs) }));
  const size = ({ shape }) => shape.reduce((product, each) => product * each, 1);
  const path = `/v2/models/${encodeURIComponent(name)}/infer`;
  if (sized.some((input) => size(input) > INLINE_ELEMENTS)) return curl(path, "--data-binary @request.json");
  const request = { inputs: sized.map((input) => ({ ...input, data: Array(size(input)).fill(0) })) };
  return curl(path, `--data-raw ${quoted(plainJson(request))}`);
}
