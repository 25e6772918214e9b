"""Finds a graph's code in the cache, or else captures and compiles the graph."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkiln._dynamo.cache_key import cache_key
from torchkiln._dynamo.graph_code import GraphCode
from torchkiln._dynamo.replay import Replay, ReplayModule
from torchkiln._schemas.options import BackendOptions
from torchkiln._system.cache_dir import default_cache_dir
from torchkiln._system.memory import release_compiler
from torchkiln.backend.native.cache import DiskCache
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.structure import Call

# Code for sizes that the earlier entries of a key refuse takes the next one.
_ENTRIES_PER_KEY = 32


def find_code(
    replay: Replay, module: ReplayModule, arguments: Sequence[Any], options: BackendOptions
) -> GraphCode:
    """`module` must be holding its weights."""
    cache, key = DiskCache(default_cache_dir()), cache_key(replay, arguments, options)
    shapes = [tensor.shape for tensor in replay.plan.tensors(arguments)]
    for number in range(_ENTRIES_PER_KEY if key else 0):
        if not (stored := cache.get(f"{key} {number}")):
            break
        if (code := GraphCode.from_bytes(stored, module)).accepts(shapes):
            return code
    code, depends_on_strides = _compiled(replay, module, arguments, options)
    buffers = [each.node.name for each in replay.plan.packed]
    if key and not depends_on_strides and (content := code.to_bytes(buffers)):
        cache.put(f"{key} {number}", content)
    return code


def _compiled(
    replay: Replay, module: ReplayModule, arguments: Sequence[Any], given: BackendOptions
) -> tuple[GraphCode, bool]:
    # Importing the compiler takes longer than all else that a hit does.
    from torchkiln._build import BuildSource
    from torchkiln._dynamo.precision import build_graph
    from torchkiln.frontend.loading.load import adopt

    options = CompileOptions(cache_dir=default_cache_dir(), threads=given.threads, fallback=given.fallback)
    call, axes = Call(tuple(replay.plan.tensors(arguments))), replay.plan.dynamic_axes(arguments)
    # The replay enters the caller's autocast itself, where the frontend can see it.
    with torch.autocast("cpu", enabled=False):
        built = build_graph(BuildSource(adopt(module), options, axes, None), call, given, replay.plan.packed)
    release_compiler()
    program = built.program
    dtypes = tuple(node.meta["val"].dtype for node in program.results)
    is_random = bool(built.lowered.steps.seed)
    code = GraphCode(
        built.executable, program.signature, program.weights, program.state, dtypes, is_random, built.notes
    )
    return code, program.layout_reader is not None
