import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from torchkiln._workbench.journal import OUTPUTS, RESULT, TRACE, JournalReader
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import LoweringReport
from torchkiln._workbench.session import lower_files
from torchkiln._workbench.subjects import SourceFiles


@dataclass
class Lowered:
    report: LoweringReport
    folder: Path

    @property
    def trace(self):
        return JournalReader(self.folder / TRACE, self.report)

    @property
    def notes(self):
        return "\n".join(self.report.notes)

    def step(self, name):
        return next(step for step in self.report.steps if step.name == name)

    def assert_gives(self, wanted):
        assert self.report.outputs is not None, self.notes
        outputs = safetensors.numpy.load_file(self.folder / OUTPUTS)
        assert len(outputs) == len(wanted)
        for index, array in enumerate(wanted):
            np.testing.assert_allclose(outputs[f"output_{index}"], array, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture
def lower(tmp_path):
    numbers = itertools.count()

    def run(source, arrays=None, weights=None, **options):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        path, inputs = folder / "source", folder / "inputs.npz"
        if isinstance(source, Path):
            path = source
        else:
            path.write_bytes(source.encode() if isinstance(source, str) else source)
        if arrays is not None:
            np.savez(inputs, **arrays) if isinstance(arrays, dict) else np.savez(inputs, *arrays)
        files = SourceFiles(path, None if arrays is None else inputs, weights)
        lower_files(files, LoweringOptions(**{"timing_budget_s": 0, "threads": 1} | options), folder)
        return Lowered(LoweringReport.model_validate_json((folder / RESULT).read_bytes()), folder)

    return run
