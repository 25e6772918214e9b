// The form: a source, a pipeline and inputs. What is typed is kept for the tab until it is lowered.
import { request, upload } from "../../api.js";
import { INPUTS, dropzones } from "../../components/dropzones.js";
import { field, select } from "../../components/fields.js";
import { form, mistake, parseShapes } from "../../components/form.js";
import { PRECISIONS } from "../../components/precision-fields.js";
import { h } from "../../dom.js";
import { navigate } from "../../router.js";
import { recall, remember } from "../../session.js";
import { page, resource } from "./urls.js";

const STAGES = ["torch", "tosa", "linalg", "loops", "llvm"];
const PLANNED = "planned";
const PASTED = "pasted.mlir";
// The marks on a model's IR, which runs only with that model's weights.
const MODEL_IR = /torchkiln\.weight|\\22weight\\22:true/;

const draftName = (lowering) => `draft.${lowering?.id ?? "new"}`;
export const discardDraft = (lowering) => remember(draftName(lowering), null);

const code = (name, rows, placeholder) =>
  h("textarea", { name, rows, placeholder, spellcheck: "false", autocapitalize: "off" });

/** The value of each field for a lowering or an example, whose files hold `texts`. */
function fieldValues({ options = {}, has_weights, plan_filename }, texts) {
  const { name, pipeline, schedule, to, entry, input_specs: specs } = options;
  const precision = plan_filename || options.plan ? PLANNED : (options.precision ?? "exact");
  const plain = { name, pipeline, schedule, to, entry, precision };
  const typed = { ...texts, ...plain, specs: specs && JSON.stringify(specs) };
  const weights = Boolean(has_weights && texts.source);
  return { ...Object.fromEntries(Object.entries(typed).map(([key, value]) => [key, value ?? ""])), weights };
}

/**
 * `earlier` is the lowering on the page, if any, and `texts` its `source` and `inputs` where they can be edited.
 * `onState` hears "edited" while the form differs from that lowering, "sent" once it is submitted, or else "".
 * Gives `{element, lower(pipeline), load(example), resume(text, lowering)}`.
 */
export function editor({ earlier, texts = { source: null, inputs: null }, onState = () => {}, signal }) {
  const original = fieldValues(earlier ?? {}, texts);
  const stored = {
    source: texts.source === null ? earlier?.source_filename : null,
    inputs: texts.inputs === null ? earlier?.inputs_filename : null,
  };
  const zones = dropzones(
    signal,
    { name: "source", label: "Source file", help: "MLIR, bytecode or a saved model", stored: stored.source },
    { ...INPUTS, label: "Inputs file", stored: stored.inputs },
  );
  const controls = {
    source: code("source", 14, "func.func @main(%x: tensor<4xf32>) -> …"),
    weights: h("input", { type: "checkbox", name: "weights" }),
    pipeline: code("pipeline", 3, "tuned"),
    inputs: code("inputs", 2, "[[1, 2, 3, 4]]"),
    name: h("input", { name: "name", maxlength: 200, placeholder: "The file's name" }),
    specs: code("specs", 2, "[3, 4], [4]"),
    schedule: code("schedule", 5, "transform.named_sequence @__transform_main(…)"),
    to: select({ name: "to" }, [["", "The end"], ...STAGES.map((stage) => [stage, stage])]),
    precision: select({ name: "precision" }, [
      ...PRECISIONS,
      ...(original.precision === PLANNED ? [[PLANNED, "As its plan says"]] : []),
    ]),
    entry: h("input.mono", { name: "entry", maxlength: 200, placeholder: "main, forward or the first" }),
  };
  const lendWeights = h(
    "label.row",
    controls.weights,
    "This is the model's IR: run it with the model's weights",
  );
  const inUse = { source: h("p.small", { role: "status" }), inputs: h("p.small", { role: "status" }) };
  const more = h(
    "details.options",
    h("summary", "Files, schedule and stopping"),
    h(
      "div.stack",
      zones.element,
      field("Transform schedule", controls.schedule),
      field("Stop at", controls.to, "Then edit the IR, and resume with the model's weights."),
      field("Function to run", controls.entry),
      field("Precision", controls.precision, "For a model. MLIR states its own types."),
    ),
  );
  const element = form(
    {
      button: h("button.primary", "Lower"),
      beside: h("span.muted.small", "Ctrl+Enter"),
      pending: "Sending…",
      failure: "This could not be lowered",
      send,
      signal,
    },
    field("Source", controls.source, "Torch, TOSA, StableHLO, Linalg or arith. Old syntax is upgraded."),
    inUse.source,
    lendWeights,
    field("Pipeline", controls.pipeline, "tuned, reference, builtin.module(…) or an mlir-opt command line."),
    h(
      "div.columns.narrow",
      field("Inputs", controls.inputs, "JSON, one entry for each argument."),
      field("Random inputs", controls.specs, "Or a shape for each. With either, it is run and timed."),
    ),
    inUse.inputs,
    field("Name", controls.name),
    more,
  );
  let hasWeights = earlier?.has_weights;
  let wasModelIr;

  const property = (name) => (name === "weights" ? "checked" : "value");
  const values = () =>
    Object.fromEntries(Object.keys(original).map((name) => [name, controls[name][property(name)]]));
  const fileIn = (part) => zones[part].file?.name ?? zones[part].stored ?? null;

  function write(changes) {
    for (const [name, value] of Object.entries(changes)) controls[name][property(name)] = value;
    for (const part of ["source", "inputs"]) if (changes[part]) zones[part].clear();
    const { schedule, to, entry, precision } = values();
    more.open ||= Boolean(schedule || to || entry) || precision !== "exact";
    changed();
  }

  /** A file is used in place of its text box until something is typed there. */
  function typed({ target }) {
    for (const part of ["source", "inputs"]) if (target === controls[part]) zones[part].clear();
    if (MODEL_IR.test(controls.source.value) !== wasModelIr) controls.weights.checked = !wasModelIr;
    changed();
  }

  function changed() {
    wasModelIr = MODEL_IR.test(controls.source.value);
    controls.source.rows = fileIn("source") && !controls.source.value ? 2 : 14;
    lendWeights.hidden = !hasWeights || Boolean(fileIn("source"));
    for (const [part, note] of Object.entries(inUse)) {
      note.hidden = !fileIn(part);
      note.textContent = `The file ${fileIn(part)} is used. Type or paste here to replace it.`;
    }
    const isTyped = JSON.stringify(values()) !== JSON.stringify(original);
    remember(draftName(earlier), isTyped ? values() : null);
    const sameFiles = ["source", "inputs"].every(
      (part) => !zones[part].file && !zones[part].stored === !stored[part],
    );
    onState(isTyped || !sameFiles ? "edited" : "");
  }

  async function send(transfer) {
    onState("sent");
    const { source, inputs, specs, weights, precision, ...plain } = values();
    const asFile = (text, name) => text.trim() && new File([text], name);
    const files = {
      source: zones.source.file ?? (!zones.source.stored && asFile(source, sourceName(weights))),
      inputs:
        zones.inputs.file ?? (zones.inputs.stored ? await storedInputs() : asFile(inputs, "inputs.json")),
    };
    if (!files.source && !zones.source.stored)
      throw mistake("There is no source.", "Paste MLIR, or choose a file.");
    const example = zones.source.stored ? earlier.options.example : undefined;
    const borrows = !example && (zones.source.stored || (weights && !lendWeights.hidden));
    const isImplied = precision === PLANNED || precision === (borrows ? original.precision : "exact");
    await start(transfer, files, {
      ...earlier?.options,
      ...Object.fromEntries(Object.entries(plain).map(([name, value]) => [name, value.trim() || undefined])),
      example,
      // Left out, it is the resumed lowering's.
      precision: isImplied ? undefined : precision,
      plan: precision === PLANNED ? earlier.options.plan : undefined,
      resume: borrows ? earlier.id : undefined,
      input_specs: files.inputs ? undefined : parseShapes(specs),
    });
  }

  function sourceName(isModelIr) {
    if (texts.source !== null) return earlier.source_filename;
    return isModelIr && hasWeights ? earlier.source_filename.replace(/(\.\w+)?$/, ".mlir") : PASTED;
  }

  async function storedInputs() {
    return new File(
      [await (await request(resource(earlier.id, "/inputs"), { signal })).blob()],
      stored.inputs,
    );
  }

  async function start(transfer, files, options) {
    const { id } = await upload("/v1/lowerings", files, { ...options, wait: false }, transfer);
    if (earlier) discardDraft(earlier);
    await navigate(page(id));
  }

  function lower(pipeline) {
    write({ pipeline });
    element.requestSubmit();
  }

  /** The form is left alone, so that an example does not cost what was typed. */
  const load = ({ name, source, options }) =>
    start({ signal }, { source: source && new File([source], `${name}.mlir`) }, options);

  /** What has been applied to the text already, or has failed on it, is taken out of the form. */
  function resume(source, { has_weights, steps, leftovers }) {
    hasWeights = has_weights;
    const scheduled = steps.some(({ name }) => name === "transform-interpreter");
    const spent = {
      ...((leftovers.length || scheduled) && { pipeline: "" }),
      ...(scheduled && { schedule: "" }),
    };
    write({ source, to: "", weights: has_weights, ...spent });
    controls.source.setSelectionRange(0, 0);
    controls.source.focus();
  }

  element.classList.add("workbench-editor");
  element.addEventListener("input", typed);
  element.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) element.requestSubmit();
  });
  write(recall(draftName(earlier)) ?? original);
  return { element, lower, load, resume };
}
