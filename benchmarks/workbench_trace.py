"""How much a model's whole trace stores: python benchmarks/workbench_trace.py [MODEL] [PIPELINE]"""

import sys
import tempfile
import time
from pathlib import Path

import torch

from torchkiln._bench.models import build_model
from torchkiln._workbench.journal import RESULT, TRACE
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import LoweringReport
from torchkiln._workbench.session import lower_files
from torchkiln._workbench.subjects import SourceFiles

LIMIT_MB = 20


def main(name: str = "resnet18", pipeline: str = "tuned") -> int:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        torch.export.save(torch.export.export(*build_model(name)), folder / "model.pt2")
        started = time.process_time()
        lower_files(
            SourceFiles(folder / "model.pt2"), LoweringOptions(pipeline=pipeline, timing_budget_s=0), folder
        )
        seconds = time.process_time() - started
        report = LoweringReport.model_validate_json((folder / RESULT).read_bytes())
        stored_mb = sum((folder / role).stat().st_size for role in (RESULT, TRACE)) / 1e6
    print(f"{name}, {pipeline}: {len(report.steps)} steps in {stored_mb:.1f} MB, {seconds:.0f} s of CPU time")
    return int(stored_mb >= LIMIT_MB or report.outputs is None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
