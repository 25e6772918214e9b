"""Load a model and its preprocessors with `transformers`, never running code from its repository."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError

try:
    import transformers
except ImportError:
    raise TorchKilnError(
        "A Hugging Face folder or id needs transformers, which is not installed.",
        code=Code.MISSING_EXTRA,
        hint="pip install '.[hub]' in a clone. If you meant a model file, check its path.",
    ) from None


@dataclass(frozen=True)
class Pretrained:
    """A model in eval mode. A preprocessor is None if the repository has none."""

    module: Any
    tokenizer: Any
    image_processor: Any
    feature_extractor: Any
    notes: tuple[str, ...]


def load_pretrained(source: Path) -> Pretrained:
    if source.is_dir() and not (source / "config.json").is_file():
        raise TorchKilnError(
            f"{source} is a folder without config.json, so it is no Hugging Face model.",
            code=Code.BAD_MODEL,
            hint="Give a model file, or a folder that save_pretrained wrote.",
        )
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    try:
        module, missing = _load_module(str(source))
    except MemoryError:
        raise
    except Exception as error:  # transformers and the hub's client have many ways to fail
        raise _explained(source, error) from error
    notes = [f"{source} was loaded as {type(module).__name__}."]
    if missing:
        notes.append(
            f"The checkpoint lacks {len(missing)} of the weights, such as {min(missing)}: those are random."
        )
    tokenizer = _optional(transformers.AutoTokenizer, source)
    if tokenizer is not None and len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        tokenizer = None  # Without its files, transformers makes one that knows no words.
    return Pretrained(
        module.eval().requires_grad_(False),
        tokenizer,
        _optional(transformers.AutoImageProcessor, source),
        _optional(transformers.AutoFeatureExtractor, source),
        tuple(notes),
    )


def _load_module(source: str) -> tuple[torch.nn.Module, list[str]]:
    """The model with the head that its config names, and the weights that the checkpoint lacks."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None and hasattr(part, "use_cache"):
            part.use_cache = False  # A decoder is given its cache by `CachedDecoder`.
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        kind = transformers.AutoModel
    given = {"config": config, "trust_remote_code": False, "output_loading_info": True}
    # Named, since a config could otherwise ask for an attention kernel from the hub.
    try:
        module, loaded = kind.from_pretrained(source, attn_implementation="sdpa", **given)
    except ValueError:
        module, loaded = kind.from_pretrained(source, attn_implementation="eager", **given)
    return module, loaded["missing_keys"]


def _optional(auto_class: Any, source: Path) -> Any:
    with contextlib.suppress(Exception):
        return auto_class.from_pretrained(str(source), trust_remote_code=False)
    return None


def _explained(source: Path, error: Exception) -> TorchKilnError:
    if "trust_remote_code" in str(error):
        return TorchKilnError(
            f"{source} needs Python code from its repository, which TorchKiln never runs.",
            code=Code.UNSUPPORTED_MODEL,
            stage="load",
            hint="If you trust that code, load the model yourself and pass it to torchkiln.compare.",
        )
    cause = " ".join(str(error).split())[:400] or type(error).__name__
    if source.is_dir():
        return TorchKilnError(f"transformers cannot load {source}: {cause}", code=Code.BAD_MODEL)
    return TorchKilnError(
        f"The model file {source} does not exist, and no Hugging Face model loads by that id: {cause}",
        code=Code.MISSING_FILE,
        hint="Check the spelling and the network. A private or gated model needs HF_TOKEN.",
    )
