"""Compile and time one model on one side of the benchmark, inside that side's process."""

import copy
import functools
import gc
import statistics
import time
from pathlib import Path

import torch

from torchkiln._bench import sides
from torchkiln._bench.models import build_model, inputs_like, is_transformer
from torchkiln._bench.results import Memory
from torchkiln._compiled import CompiledModel
from torchkiln._measure.profile import profile_kernels
from torchkiln._measure.timing import time_call
from torchkiln._parity.judge import judge_output
from torchkiln._parity.relative_error import largest_relative_error
from torchkiln._schemas.report import OutputParity, Profile
from torchkiln._system.memory import gc_paused, keep_heap, trim_heap
from torchkiln.frontend.program.structure import Call

IDLE_POLL_S, IDLE_TIMEOUT_S = 0.02, 2.0
CALIBRATION_SAMPLES, JUDGED_SAMPLES = 16, 4


class Runner:
    def __init__(self, side: str, model: str, threads: int, precision: str) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._prepare = sides.load(side)
        self._model, self._args = build_model(model)
        is_calibrated = precision not in ("exact", "bfloat16")
        calibration = inputs_like(self._args, CALIBRATION_SAMPLES * is_calibrated, seed=1)
        self._settings = sides.SideSettings(threads, precision, calibration, is_transformer(self._model))
        self._loaded_mb = reset_peak_mb()

    def compile(self) -> float:
        """Seconds from the module to its first result."""
        started = time.perf_counter()
        self._bind = self._prepare(self._model, self._args, self._settings)
        self._call = self._bind(self._args)
        with torch.inference_mode():
            self._call()
        seconds = time.perf_counter() - started
        self._compiling_mb = status_mb("VmHWM")
        reset_peak_mb()
        keep_heap()
        _wait_until_idle()
        return seconds

    def time_calls(self, seconds: float) -> list[float]:
        """Time calls for `seconds`, after one that wakes the threads and refills the caches."""
        with torch.inference_mode(), gc_paused():
            self._call()
            deadline = time.perf_counter() + seconds
            samples = [time_call(self._call)]
            while time.perf_counter() < deadline:
                samples.append(time_call(self._call))
        _wait_until_idle()
        return samples

    def memory(self) -> Memory:
        return Memory(
            compiling_mb=max(0.0, self._compiling_mb - self._loaded_mb),
            running_mb=max(0.0, status_mb("VmHWM") - self._loaded_mb),
        )

    def check(self) -> OutputParity:
        def exact() -> torch.Tensor:
            wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in self._args]
            return torch.as_tensor(copy.deepcopy(self._model).double()(*wide))

        with torch.inference_mode():
            output = torch.as_tensor(self._call())
            return judge_output("output_0", output, self._model(*self._args), exact=exact, summarise=False)

    def relative_error(self) -> float:
        with torch.inference_mode():
            return statistics.fmean(
                largest_relative_error([torch.as_tensor(self._bind(args)())], [self._model(*args)])
                for args in inputs_like(self._args, JUDGED_SAMPLES, seed=2)
            )

    def profile(self) -> Profile | None:
        if isinstance(self._call, functools.partial) and isinstance(self._call.func, CompiledModel):
            return profile_kernels(self._call.func._bound, Call(self._args), cache_dir=None)
        return None


def _wait_until_idle() -> None:
    """Wait until this process's threads stop spinning, so that the next side has the cores to itself."""
    deadline = time.perf_counter() + IDLE_TIMEOUT_S
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(IDLE_POLL_S)
        if time.process_time() - used < IDLE_POLL_S / 10:
            return


def status_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def reset_peak_mb() -> float:
    """Release freed memory, reset the kernel's peak of resident memory, and return the resident size."""
    gc.collect()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    return status_mb("VmRSS")
