import { json } from "../api.js";
import { h } from "../dom.js";
import { navigate } from "../router.js";
import { submitExample } from "../submit.js";
import { runPage } from "../urls.js";
import { card } from "./blocks.js";
import { attempt } from "./dialog.js";
import { icon } from "./icon.js";

/** The bundled models, each a button that runs it with `readOptions()`. */
export async function examplesCard(signal, readOptions = () => ({})) {
  const { examples } = await json("/v1/examples", { signal });
  const button = ({ name, description }) => {
    const onclick = attempt("The example could not be started", async () => {
      await navigate(runPage((await submitExample(name, readOptions(), signal)).id));
    });
    return h(
      "button.example",
      { type: "button", onclick },
      h("strong", name),
      h("span.muted.small", description),
      icon("next"),
    );
  };
  return card(
    {
      title: "Try a bundled example",
      caption: "One click compiles it, checks it and times it.",
      level: "h2",
    },
    h("div.examples", examples.map(button)),
  );
}
