"""A language model whose key-value cache is among its inputs and outputs."""

import inspect
from typing import Any

import torch
import transformers

Cache = list[dict[str, torch.Tensor]]

_WRONG_MASK = "attention_mask must be as long as the cache and input_ids together"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def is_decoder(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def has_key_value_cache(model: Any) -> bool:
    """Whether the model is a decoder whose whole state is keys and values, unlike a state-space model."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if not is_decoder(model) or not set(layer_types) <= _ATTENTION_LAYERS:
        return False
    ids = torch.ones(1, 2, dtype=torch.int64)
    try:
        layers = CachedDecoder(model)(ids, ids, [])["past_key_values"]
        return bool(layers) and all(layer["key"].shape[2] == 2 for layer in layers)
    except Exception:  # Each other kind of cache fails in its own way.
        return False


class CachedDecoder(torch.nn.Module):
    """One step of generation. `attention_mask` covers the cached tokens and then the new ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        parameters = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # by its version

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, past_key_values: Cache
    ) -> dict[str, Any]:
        cache = transformers.DynamicCache()
        for index, layer in enumerate(past_key_values):
            cache.update(layer["key"], layer["value"], index)
        # Checked on tensors and read by index. If export equated the sizes, it would take the mask to be
        # at least 4 long, since it takes each dynamic size to be at least 2.
        length = cache.get_seq_length() + input_ids.shape[1]
        torch.ops.aten._assert_async.msg(torch.full((), attention_mask.shape[1]) == length, _WRONG_MASK)
        attention_mask = attention_mask.index_select(1, torch.arange(length))
        more = {self._cache_name: cache}
        if self._takes_positions:  # Padding takes no position, as in `generate`.
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
            more["position_ids"] = positions.narrow(1, cache.get_seq_length(), input_ids.shape[1])
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=True, **more)
        layers = [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
        return {"logits": result.logits, "past_key_values": layers}
