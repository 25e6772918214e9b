// The form: a source, a pipeline and inputs. An earlier lowering lends what is not posted again.
import { ApiError, upload } from "../../api.js";
import { dropzone, field, select } from "../../components/fields.js";
import { problem } from "../../components/problem.js";
import { fill, h } from "../../dom.js";
import { navigate } from "../../router.js";
import { page } from "./urls.js";

const STAGES = ["torch", "tosa", "linalg", "loops", "llvm"];

const code = (name, rows, value, placeholder) =>
  h("textarea", { name, rows, placeholder, spellcheck: "false", autocapitalize: "off" }, value ?? "");

/** Gives `{element, lower(changes), load(example), edit(source)}`. */
export function editor(earlier, earlierSource, signal) {
  const { example: _, resume: __, wait: ___, ...kept } = earlier?.options ?? {};
  let carried = earlier ? { ...kept, resume: earlier.id } : {};
  let name = earlier?.name ?? "pasted.mlir";
  const stored = earlier && !earlierSource && `${earlier.name} is stored. Paste MLIR here to replace it.`;
  const source = code("source", 14, earlierSource, stored || "func.func @main(%x: tensor<4xf32>) -> …");
  const pipeline = code("pipeline", 3, kept.pipeline, "tuned");
  const schedule = code("schedule", 5, kept.schedule, "transform.named_sequence @__transform_main(…)");
  const inputs = code("inputs", 2, "", earlier?.inputs_filename ? "The same as before" : "[[1, 2, 3, 4]]");
  const specs = code("specs", 2, kept.input_specs && JSON.stringify(kept.input_specs), '[{"shape": [3, 4]}]');
  const to = select({ name: "to" }, [["", "The end"], ...STAGES.map((stage) => [stage, stage])], kept.to);
  const feedback = h("div.feedback");
  const button = h("button.primary", { type: "submit" }, "Lower");

  const element = h(
    "form.card.stack.workbench-editor",
    { onsubmit: submitted, onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submitted(event) },
    field("Source", source, "Torch, TOSA, StableHLO, Linalg or arith. Old syntax is upgraded."),
    field("Pipeline", pipeline, "tuned, reference, builtin.module(…) or an mlir-opt command line."),
    field("Inputs", inputs, "JSON, one entry for each argument. With inputs, the result is run and timed."),
    h(
      "details.options",
      { open: Boolean(kept.schedule || kept.to) },
      h("summary", "Files, schedule and stopping"),
      h(
        "div.stack",
        h(
          "div.dropzones",
          dropzone({ name: "source-file", label: "Source file", help: "MLIR, bytecode or a saved model" }),
          dropzone({ name: "inputs-file", label: "Inputs file", help: ".npz, .npy, safetensors or JSON" }),
        ),
        field("Random inputs", specs, "Used if no inputs are given."),
        field("Transform schedule", schedule),
        field("Stop at", to, "Then edit the IR, and resume with the model's weights."),
      ),
    ),
    feedback,
    h("div.row", button, h("span.muted.small", "Ctrl+Enter")),
  );

  function submitted(event) {
    event.preventDefault();
    lower();
  }

  function parts() {
    const form = new FormData();
    const attach = (part, box, filename) => {
      const [file] = element.elements[`${part}-file`].files;
      if (file) form.append(part, file);
      else if (box.value.trim()) form.append(part, new Blob([box.value]), filename);
    };
    attach("source", source, name);
    attach("inputs", inputs, "inputs.json");
    const options = {
      ...carried,
      example: form.has("source") ? undefined : carried.example,
      pipeline: pipeline.value.trim() || undefined,
      schedule: schedule.value.trim() || undefined,
      to: to.value || undefined,
      input_specs: specs.value.trim() && !form.has("inputs") ? parsedSpecs() : undefined,
    };
    form.append("options", JSON.stringify(options));
    return form;
  }

  function parsedSpecs() {
    try {
      return JSON.parse(specs.value);
    } catch (error) {
      throw new ApiError(0, { error: `The random inputs are not valid JSON: ${error.message}` });
    }
  }

  async function lower(changes = {}) {
    if (button.disabled) return;
    pipeline.value = changes.pipeline ?? pipeline.value;
    button.disabled = true;
    fill(feedback, h("p.muted", { role: "status" }, "Lowering…"));
    try {
      await navigate(page((await upload("/v1/lowerings", parts(), { signal })).id));
    } catch (error) {
      if (!signal.aborted) fill(feedback, problem("This could not be lowered", error));
    }
    button.disabled = false;
  }

  function load(example) {
    element.reset();
    carried = example.source ? {} : example.options;
    name = `${example.name}.mlir`;
    source.value = example.source ?? "";
    specs.value = example.options.input_specs ? JSON.stringify(example.options.input_specs) : "";
    return lower({ pipeline: example.options.pipeline ?? "" });
  }

  function edit(text) {
    source.value = text;
    to.value = "";
    source.focus();
  }

  return { element, lower, load, edit };
}
