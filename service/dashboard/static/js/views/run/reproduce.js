// A run's files, and the command that repeats it.
import { card, facts, section } from "../../components/blocks.js";
import { download } from "../../components/download.js";
import { snippet } from "../../components/snippet.js";
import { repeatCommand } from "../../curl.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { runResource, url } from "../../urls.js";

export function reproduceSection(run) {
  const input = ({ name, dtype, shape }) => h("div", h("code", `${name}: ${dtype} ${format.shape(shape)}`));
  return section(
    "Reproduce",
    h(
      "div.columns.wide",
      card(
        { title: "Repeat with curl", caption: "It uses the files that this server holds." },
        snippet("curl command", repeatCommand(run)),
      ),
      card(
        { title: "Downloads" },
        h("div.row", downloads(run)),
        fails(run) && h("p.muted.small", "There is no artifact: none is made of code that fails parity."),
        facts(
          ["Model file", run.model_filename],
          ["SHA-256", run.model.id && h("code", run.model.id)],
          ["Inputs", run.inputs?.length > 0 && run.inputs.map(input)],
        ),
      ),
    ),
  );
}

function downloads(run) {
  const outputs = (of) => {
    const lacksNumpyType = run.outputs.some(({ dtype }) => /^(bfloat16|float8)/.test(dtype));
    const type = lacksNumpyType ? "safetensors" : "npz";
    return download(
      `${format.sentence(of)} outputs`,
      url(runResource(run.id, "/outputs"), { of, format: type }),
      `${of}.${type}`,
    );
  };
  return [
    run.status === "done" && ["compiled", "eager"].map(outputs),
    run.model.id && download("Model", runResource(run.id, "/model"), run.model_filename),
    run.inputs_filename && download("Inputs", runResource(run.id, "/inputs"), run.inputs_filename),
    run.status === "done" &&
      !fails(run) &&
      download("Artifact", runResource(run.id, "/artifact"), artifactName(run)),
    download("JSON", runResource(run.id), "run.json"),
  ];
}

const fails = (run) => run.parity?.verdict === "fail";
const artifactName = (run) => `${run.name.replace(/\.\w+$/, "")}.kiln`;
