import { pageHeading } from "../components/blocks.js";
import { INPUTS, dropzones } from "../components/dropzones.js";
import { examplesCard } from "../components/examples.js";
import { exportGuide } from "../components/export-guide.js";
import { field, numberInput, select } from "../components/fields.js";
import { checkFields, form, mistake, parseJson } from "../components/form.js";
import { precisionFields } from "../components/precision-fields.js";
import { h } from "../dom.js";
import { navigate } from "../router.js";
import { submitFiles } from "../submit.js";
import { runPage } from "../urls.js";

const TRIALS = { seeds: "More seeds", scaled: "Scaled", zeros: "Zeros", extreme: "Extreme values" };
const DATASET = /\.zip$|dataset|samples|calib/i;
const PLAN = /plan\b.*\.json$/i;
const NUMBERS = ["threads", "timing_budget_s", "rtol", "atol"];

export async function newRunView({ signal }) {
  const zones = dropzones(
    signal,
    {
      name: "model",
      label: "Drop or choose a model",
      help: "torch.export, TorchScript or FX",
      pattern: /\.pt2$/i,
    },
    {
      ...INPUTS,
      label: "Add inputs (optional)",
      pattern: new RegExp(`^(?!.*(${DATASET.source}|${PLAN.source})).*(${INPUTS.pattern.source})`, "i"),
    },
    { name: "dataset", label: "Add a dataset (optional)", help: "Stacked inputs, or a zip", pattern: DATASET },
    { name: "plan", label: "Add a saved plan (optional)", help: "In place of a precision", pattern: PLAN },
  );
  const precision = precisionFields(zones);
  const chosenOptions = () => ({ ...readOptions(element), ...precision.options() });

  async function send(transfer) {
    if (!zones.model.file)
      throw mistake("No model is chosen.", "Drop its file on this page, or try an example.");
    const options = chosenOptions();
    if (options.precision === "auto" && !zones.dataset.file)
      throw mistake("The search needs a dataset.", "Add about a hundred inputs like the real ones.");
    await navigate(runPage((await submitFiles(zones.files(), options, transfer)).id));
  }

  const button = h("button.primary", "Compile and run");
  const element = form(
    { button, pending: "Uploading…", failure: "The run could not be started", send, signal },
    zones.element,
    precision.element,
    optionFields(),
  );
  const examples = await examplesCard(signal, chosenOptions);
  return {
    title: "New run",
    content: [
      pageHeading("New run", "Compile a model, compare it with eager PyTorch, and time both."),
      h("div.with-aside", h("div.page", element, examples), exportGuide()),
    ],
  };
}

function optionFields() {
  const number = (name, placeholder, limits) => numberInput({ name, placeholder, ...limits });
  const pipelines = [
    ["tuned", "Tuned"],
    ["reference", "Reference (plain loops)"],
  ];
  const trial = ([value, label]) =>
    h("label.row", h("input", { type: "checkbox", name: "trials", value }), label);
  const more = h("input.mono", {
    name: "more",
    placeholder: '{"input_specs": [{"shape": [1, 3, 224, 224]}]}',
    spellcheck: "false",
  });
  const fields = h(
    "div.stack",
    h(
      "div.fields",
      field(
        "Name",
        h("input", { name: "name", maxlength: 200, placeholder: "The file's name" }),
        "Runs of one name share a history.",
      ),
      field("Pipeline", select({ name: "pipeline" }, pipelines)),
      field("Threads", number("threads", "The server's default", { min: 1, max: 1024, step: 1 })),
      field("Relative tolerance", number("rtol", "Automatic"), "If set, tolerances alone decide."),
      field("Absolute tolerance", number("atol", "Automatic")),
      field("Seconds of timing", number("timing_budget_s", "0.5"), "0 skips timing."),
    ),
    h(
      "fieldset",
      h("legend", "Also try these inputs, and report the worst"),
      Object.entries(TRIALS).map(trial),
    ),
    h(
      "label.row",
      h("input", { type: "checkbox", name: "fallback" }),
      "Let PyTorch run what cannot be compiled",
    ),
    field("Other options, as JSON", more, "Such as input_specs, seed and dynamic_shapes."),
  );
  return h("details.options", h("summary", "Options"), fields);
}

function readOptions(element) {
  checkFields(element);
  const data = new FormData(element);
  const options = otherOptions(data.get("more"));
  for (const name of NUMBERS) if (data.get(name)) options[name] = Number(data.get(name));
  if (data.get("name").trim()) options.name = data.get("name").trim();
  if (data.get("pipeline") !== "tuned") options.pipeline = data.get("pipeline");
  if (data.has("fallback")) options.fallback = true;
  if (data.has("trials")) options.trials = data.getAll("trials");
  return options;
}

function otherOptions(text) {
  const hint = 'Write an object such as {"seed": 1}, or leave the field empty.';
  const options = parseJson(text.trim() || "{}", "The other options", hint);
  if (options?.constructor !== Object) throw mistake("The other options must be in braces.", hint);
  return options;
}
