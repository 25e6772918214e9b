// Serves the model of a run that passed, as a new model or in place of one: `?run=ID&name=NAME`.
import { json, upload } from "../api.js";
import { empty, pageHeading } from "../components/blocks.js";
import { field, numberInput, select } from "../components/fields.js";
import { form } from "../components/form.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { navigate } from "../router.js";
import { remember } from "../session.js";
import { modelPage, modelResource, runResource } from "../urls.js";

const asModelName = (text) =>
  text
    .replace(/\.(pt2?|pth)$/, "")
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[.-]+/, "")
    .slice(0, 128);

export async function serveView({ query, signal }) {
  const [{ models }, { runs: recent }, given] = await Promise.all([
    json("/v1/models", { signal }),
    json("/v1/runs?verdict=pass&limit=100", { signal }),
    query.run && json(runResource(query.run), { signal }),
  ]);
  const runs = new Map([given, ...recent].filter(Boolean).map((run) => [run.id, run]));
  const heading = pageHeading(
    "Serve a model",
    "Its parity is checked once more, and then it takes requests.",
  );
  const newRun = h("a.button.primary", { href: "/new" }, "Upload a model");
  const content = runs.size
    ? serveForm(runs, models, query, signal)
    : empty("No run has passed yet", "A model is served from a run in which it passed parity.", newRun);
  return { title: "Serve a model", content: [heading, content] };
}

function serveForm(runs, models, query, signal) {
  const choices = [...runs].map(([id, each]) => [
    id,
    `${each.name} · ${each.precision} · ${format.date(each.created_at, { precise: true })}`,
  ]);
  const run = select({ name: "run" }, choices, query.run);
  const name = h("input", {
    name: "name",
    required: true,
    maxlength: 128,
    list: "served",
    autocomplete: "off",
  });
  const rate = numberInput({ name: "rate", max: 100 });
  const batch = numberInput({ name: "batch", min: 1, max: 4096, step: 1 });
  const button = h("button.primary");
  const effect = h("p.muted", { role: "status" });
  let isNamed = Boolean(query.name);

  function describe() {
    if (!isNamed) name.value = asModelName(runs.get(run.value).name);
    const served = models.find((model) => model.name === name.value.trim());
    rate.placeholder = format.number(100 * (served?.checks.rate ?? 0));
    batch.placeholder = served?.options.max_batch_size ?? 32;
    fill(button, served ? "Replace" : "Serve");
    fill(
      effect,
      served && `This replaces version ${served.version} of ${served.name}. Empty settings stay as they are.`,
    );
  }

  async function send(transfer) {
    const options = {
      run_id: run.value,
      check_rate: rate.value ? rate.value / 100 : undefined,
      max_batch_size: batch.value ? Number(batch.value) : undefined,
    };
    const served = await upload(modelResource(name.value.trim()), {}, options, {
      ...transfer,
      method: "PUT",
    });
    remember("served", { run_id: served.run_id, notes: served.notes });
    await navigate(modelPage(served.name));
  }

  const element = form(
    { button, pending: "Compiling and loading…", failure: "The model is not served", send, signal },
    field("Run", run, [
      "The latest that passed. For another model, ",
      h("a", { href: "/new" }, "run it first"),
      ".",
    ]),
    h(
      "div.fields",
      field("Name", name, "Letters, digits, dots, dashes and underscores."),
      field("Live checks, in percent", rate, "The share of answers that are compared with eager's."),
      field("Largest batch", batch, "The most rows that requests are joined into."),
    ),
    h(
      "datalist",
      { id: "served" },
      models.map((model) => h("option", { value: model.name })),
    ),
    effect,
  );
  element.addEventListener("input", ({ target }) => {
    isNamed ||= target === name;
    describe();
  });
  name.value = query.name ?? "";
  describe();
  return element;
}
