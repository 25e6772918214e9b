"""An existing artifact, in the place of freshly compiled code, so that it can be judged and timed."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln._artifact import arrays
from torchkiln._artifact.loading import Artifact, LoadedModel, LoadedVersion, choose_version
from torchkiln._bound import BoundModel
from torchkiln._build import Build
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.backend.runtime.manifest import KernelProfile
from torchkiln.frontend.calling import trees
from torchkiln.frontend.loading.model import Model


def dynamic_shapes_of(artifact: Artifact, model: Model) -> dict[str, list[int]] | None:
    """The axes that vary in the artifact, by input. An export has its own."""
    inputs = artifact.contents.versions[0].description.inputs
    axes = {spec.name: [axis for axis, size in enumerate(spec.shape) if size is None] for spec in inputs}
    return axes if any(axes.values()) and not isinstance(model.source, ExportedProgram) else None


class BoundArtifact(BoundModel):
    """An artifact's code for one target, with its own weights and buffers. `build` describes the model."""

    def __init__(
        self, artifact: Artifact, versions: Sequence[LoadedVersion], build: Build, threads: int
    ) -> None:
        self.build, self.threads, self.flatten = build, threads, build.program.signature.flatten
        self.state, self.state_lock = [weight.read() for weight in build.program.state], fork_safe_lock()
        self._artifact, self._versions = artifact, versions
        self._loaded = LoadedModel(versions, artifact.state(), artifact.file)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._loaded(*args, **kwargs)

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Starts from the buffers as they were saved, and leaves the new ones in the last of `tensors`."""
        program, state = self.build.program, self._artifact.state()
        contract = program.binder.contract
        kwargs = {name: trees.rebuild(tree, (), tensors) for name, tree in contract.arguments.items()}
        args = [kwargs.pop(name) for name in itertools.takewhile(kwargs.__contains__, contract.positional)]
        try:
            version, (values, given) = choose_version(self._versions, args, kwargs)
        except TorchKilnError as error:
            message = f"The artifact does not take a call that the model takes. {error.message}"
            raise TorchKilnError(message, code=error.code, hint=error.hint) from None
        result = version.run(values, given, state, arrays.TorchTensors(torch))
        for weight, tensor in zip(program.state, tensors[len(tensors) - len(program.state) :], strict=True):
            if weight.name not in state or state[weight.name].nbytes != tensor.nbytes:
                raise TorchKilnError(
                    f"The model changes its buffer '{weight.name}', and the artifact holds none like it.",
                    code=Code.BAD_ARTIFACT,
                    hint="Give the model that the artifact was made from.",
                )
            tensor.copy_(torch.from_numpy(state[weight.name]).view(tensor.dtype).view(tensor.shape))
        return result

    def profile(self, inputs: Sequence[torch.Tensor]) -> Sequence[KernelProfile]:
        """None, since its kernels need not be those of `build`."""
        return ()
