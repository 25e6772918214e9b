"""The bundled examples. Listing them imports no torch; `save` does."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BundledExample:
    name: str
    description: str

    @property
    def filename(self) -> str:
        return f"{self.name}.pt2"

    def save(self, path: Path) -> None:
        """Write an export archive with the model's inputs inside."""
        import torch

        from torchkiln._examples.models import BUILDERS

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, args = BUILDERS[self.name]()
        with path.open("wb") as file:
            torch.export.save(torch.export.export(model.eval(), args), file)


EXAMPLES = {
    example.name: example
    for example in (
        BundledExample("mlp", "Three linear layers with ReLU, on one row of 256 features."),
        BundledExample(
            "convnet", "A residual image classifier with batch norm and pooling, on a 64 x 64 image."
        ),
        BundledExample("transformer", "Two encoder layers with masked attention, on 32 tokens."),
    )
}
