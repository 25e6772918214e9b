import { ApiError } from "../api.js";
import { pageHeading } from "../components/blocks.js";
import { examplesCard } from "../components/examples.js";
import { exportGuide } from "../components/export-guide.js";
import { dropzone, field, select } from "../components/fields.js";
import { problem } from "../components/problem.js";
import { fill, h } from "../dom.js";
import { navigate } from "../router.js";
import { submitFiles } from "../submit.js";
import { runPage } from "../urls.js";

const TRIALS = { seeds: "More seeds", scaled: "Scaled", zeros: "Zeros", extreme: "Extreme values" };
const NUMBERS = ["threads", "timing_budget_s", "rtol", "atol"];

export async function newRunView({ signal }) {
  const start = h("button.primary", "Compile and run");
  const feedback = h("div.feedback");
  const form = h(
    "form.card.stack",
    { onsubmit: submit },
    h(
      "div.dropzones",
      dropzone({
        name: "model",
        label: "Drop or choose a model",
        help: "torch.export, TorchScript or FX",
        required: true,
      }),
      dropzone({
        name: "inputs",
        label: "Add inputs (optional)",
        help: ".npz, .npy, safetensors, JSON or torch.save",
      }),
    ),
    optionFields(),
    feedback,
    h("div.row", start),
  );

  async function submit(event) {
    event.preventDefault();
    const bar = h("progress", { value: 0, "aria-label": "Upload" });
    const files = { model: form.elements.model.files[0], inputs: form.elements.inputs.files[0] };
    fill(feedback, h("p.muted.small", "Uploading…"), bar);
    start.disabled = true;
    try {
      const run = await submitFiles(files, readOptions(form), {
        signal,
        onProgress: (share) => (bar.value = share),
      });
      navigate(runPage(run.id));
    } catch (error) {
      fill(feedback, problem("The run could not be started", error));
      start.disabled = false;
    }
  }

  const examples = await examplesCard(signal, () => readOptions(form));
  return {
    title: "New run",
    content: [
      pageHeading("New run", "Compile a model, compare it with eager PyTorch, and time both."),
      h("div.with-aside", h("div.page", form, examples), exportGuide()),
    ],
  };
}

function optionFields() {
  const number = (name, placeholder, min = 0, step = "any") =>
    h("input", { name, type: "number", min, step, placeholder });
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
      field("Threads", number("threads", "The server's default", 1, 1)),
      field("Relative tolerance", number("rtol", "Automatic"), "If set, tolerances alone decide."),
      field("Absolute tolerance", number("atol", "Automatic")),
      field("Seconds of timing", number("timing_budget_s", "0.5"), "0 skips timing."),
    ),
    h(
      "fieldset",
      h("legend", "Also try these inputs, and report the worst"),
      Object.entries(TRIALS).map(trial),
    ),
    field("Other options, as JSON", more, "Such as input_specs, seed and dynamic_shapes."),
  );
  return h("details.options", h("summary", "Options"), fields);
}

function readOptions(form) {
  const data = new FormData(form);
  const options = otherOptions(data.get("more"));
  for (const name of NUMBERS) if (data.get(name)) options[name] = Number(data.get(name));
  if (data.get("name").trim()) options.name = data.get("name").trim();
  if (data.get("pipeline") !== "tuned") options.pipeline = data.get("pipeline");
  if (data.has("trials")) options.trials = data.getAll("trials");
  return options;
}

function otherOptions(text) {
  try {
    const options = JSON.parse(text.trim() || "{}");
    if (options?.constructor !== Object) throw new TypeError("it must be in braces");
    return options;
  } catch ({ message }) {
    const hint = 'Write an object such as {"seed": 1}, or leave the field empty.';
    throw new ApiError(0, { error: `The other options are not a JSON object: ${message}.`, hint });
  }
}
