import { h } from "../dom.js";
import { card } from "./blocks.js";
import { snippet } from "./snippet.js";

const EXPORT = `import torch

model.eval()
example = (torch.randn(1, 3, 224, 224),)
program = torch.export.export(model, example)
torch.export.save(program, "model.pt2")`;

export const exportGuide = () =>
  card(
    { title: "How to export a model", caption: "Run this where your model is defined.", level: "h2" },
    snippet("export code", EXPORT),
    h(
      "p",
      "The example input is saved inside the file, so ",
      h("code", "model.pt2"),
      " is all that you need.",
    ),
    h(
      "p.muted",
      [
        "Files from ",
        h("code", "torch.jit.save"),
        " and saved FX graph modules work too. Give those an inputs file: ",
      ],
      [h("code", 'torch.save(example, "inputs.pt")'), "."],
    ),
  );
