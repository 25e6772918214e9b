"""Compiles an MLIR module to an Executable, through the disk cache."""

import functools
import hashlib
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from torch_mlir import ir

from torchkiln.backend import mlir, steps
from torchkiln.backend.from_linalg.signature import read_signature
from torchkiln.backend.from_linalg.values import Unplannable
from torchkiln.backend.native.cache import DiskCache
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.pipelines import plain
from torchkiln.backend.pipelines.definitions import OPTIMISE, TO_LINALG
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.runtime.executable import Executable, ObjectCode
from torchkiln.backend.runtime.frame import entry_points
from torchkiln.backend.staging import program as staging
from torchkiln.backend.steps import Observer
from torchkiln.backend.target import Target, find_target, find_targets

OPTIMISATIONS = tuple(step.name for step in OPTIMISE if step.optional)


def compile_module(
    source: str | bytes, options: CompileOptions, observer: Observer = steps.unobserved
) -> Executable:
    targets = find_targets(options.target, options.threads)
    first, *others = (_compile_for(target, source, options, observer) for target in targets)
    notes = dict.fromkeys(note for each in (first, *others) for note in each.notes)
    return replace(first, siblings=tuple(others), notes=tuple(notes))


def _compile_for(
    target: Target, source: str | bytes, options: CompileOptions, observer: Observer
) -> Executable:
    if options.cache_dir is None:
        return build(mlir.parse(source), options, target, observer)
    cache, key = DiskCache(options.cache_dir), _cache_key(source, options, target)
    if stored := cache.get(key):
        return Executable.from_bytes(stored)
    executable = build(mlir.parse(source), options, target, observer)
    cache.put(key, executable.to_bytes())
    return executable


def build(module: ir.Module, options: CompileOptions, target: Target, observer: Observer) -> Executable:
    steps.run(TO_LINALG, module, observer)
    return build_linalg(module, options, target, observer)


def build_linalg(
    module: ir.Module, options: CompileOptions, target: Target, observer: Observer
) -> Executable:
    signature = read_signature(mlir.entry_function(module))
    texts = {"linalg": mlir.text(module)}
    manifest, notes = None, []
    if options.pipeline == "tuned":
        try:
            module, manifest = staging.lower_program(module, signature, target, options, observer)
        except Unplannable as reason:
            notes.append(
                "The whole program runs as scalar loops on one thread, which is slow, "
                f"because the tuned pipeline cannot plan {reason}."
            )
    manifest = manifest or plain.lower_program(module, signature, target, observer)
    texts["llvm"] = mlir.text(module, locations=False, verified=True)
    start = time.perf_counter()
    # LLVM would find uses of its own for an extension, so it gets only those that the manifest names.
    library, code = build_native(
        module, replace(target, extensions=manifest.extensions), entry_points(manifest)
    )
    foreign = None
    if missing_features(target.level):
        foreign, host = ObjectCode(manifest, code), find_target()
        library, code = build_native(module, replace(host, extensions=()), entry_points(manifest))
        manifest = replace(manifest, level=host.level)
        notes.append(
            f"This processor cannot run {target.name}, so that target's own code is built but never run here."
        )
    observer("llvm", time.perf_counter() - start, None)
    return Executable(manifest, library, code, texts, notes=tuple(notes), foreign=foreign)


def _cache_key(source: str | bytes, options: CompileOptions, target: Target) -> str:
    graph = hashlib.sha256(source.encode() if isinstance(source, str) else source).hexdigest()
    host = find_target().level
    return repr((graph, options.pipeline, sorted(options.disabled), target, host, _compiler_version()))


@functools.cache
def _compiler_version() -> str:
    """A hash of the backend's source, so that no edit can be served stale code from the cache."""
    digest = hashlib.sha256(metadata.version("torch-mlir").encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
