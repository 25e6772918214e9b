"""What a confined worker does for a lowering."""

from collections.abc import Callable

from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._run import Lease
from torchkiln._workbench.session import lower_files
from torchkiln._workbench.subjects import SourceFiles
from torchkiln.service.jobs.protocol import Task


def lower(task: Task, begin: Callable[[str], None], lease: Lease) -> None:
    assert task.lowering is not None
    folder = task.folder
    source = folder.given / "source"
    if task.example:
        begin("export")
        source = folder.made / "model"
        EXAMPLES[task.example].save(source)
    files = SourceFiles(source, folder.given_file("inputs"), folder.given_file("weights"))
    options = task.with_plan(task.lowering)
    lower_files(files, options, folder.made, limits=task.limits, on_stage=begin, timing_lease=lease)
