// Gives inputs to a run that failed for want of the right ones.
import { INPUTS, dropzones } from "../../components/dropzones.js";
import { field } from "../../components/fields.js";
import { form, mistake, parseShapes } from "../../components/form.js";
import { h } from "../../dom.js";
import { navigate } from "../../router.js";
import { submitAgain } from "../../submit.js";
import { runPage } from "../../urls.js";

export const needsInputs = ({ stage, code }) => stage === "inputs" || code === "model_raised";

export function inputsForm(run, signal) {
  const zones = dropzones(signal, { ...INPUTS, label: "Drop or choose inputs" });
  const shapes = h("input.mono", {
    name: "shapes",
    placeholder: "[1, 3, 224, 224], [1, 10]",
    spellcheck: "false",
  });

  async function send(transfer) {
    const options = zones.inputs.file ? {} : { input_specs: parseShapes(shapes.value) };
    if (!zones.inputs.file && !options.input_specs)
      throw mistake("Choose a file of inputs, or type their shapes.");
    await navigate(runPage((await submitAgain(run, transfer, zones.files(), options)).id));
  }

  const button = h("button.primary", "Run with these inputs");
  return form(
    { button, pending: "Uploading…", failure: "The run could not be started", send, signal },
    h("header", h("h2", "Give it inputs"), h("p", "The stored model runs again, with the same options.")),
    zones.element,
    field(
      "Or random inputs of these shapes",
      shapes,
      'For other types, write {"shape": [1, 8], "dtype": "int64", "high": 9}.',
    ),
  );
}
