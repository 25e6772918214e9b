"""Work out from a model's config how it is called, and which of its inputs' sizes vary."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchkiln._hub.decoder import CachedDecoder, has_key_value_cache
from torchkiln._hub.loading import Pretrained
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.loading.model import Argument, Model
from torchkiln.frontend.program.structure import Call

Inputs = dict[str, torch.Tensor]

EXAMPLE_TOKENS = 32
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CACHE = "past_key_values"


class HubModel:
    """A pretrained model with two random calls of different sizes, `example` and `other`.

    Inputs are flat, under the names that an inputs file gives them: `past_key_values_0_key`. Both calls
    are empty for a model that takes neither text, images nor sound.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained, self._config = pretrained, pretrained.module.config
        self.is_cached = has_key_value_cache(pretrained.module)
        self.module = CachedDecoder(pretrained.module) if self.is_cached else pretrained.module
        self._parameters = inspect.signature(self.module.forward).parameters
        self._random = np.random.default_rng(0)
        self.example, self.other = self._random_inputs(1.0), self._random_inputs(0.75)

    @property
    def dynamic_axes(self) -> dict[str, list[int]]:
        """The batch, and each axis whose size the preprocessor does not fix."""
        return {
            name: [
                axis
                for axis, size in enumerate(each.shape)
                if not axis or size != self.other[name].shape[axis]
            ]
            for name, each in self.example.items()
        }

    def as_model(self) -> Model:
        model = adopt(self.module)
        if not self.example:
            return model
        axes = self.dynamic_axes
        arguments = tuple(
            Argument(
                name,
                dtype=each.dtype,
                shape=tuple(None if axis in axes[name] else size for axis, size in enumerate(each.shape)),
                required=not position,
            )
            for position, (name, each) in enumerate(self.example.items())
        )
        return replace(model, arguments=arguments, assemble=self.call, examples=self.call(self.example))

    def call(self, given: Mapping[str, Any]) -> Call:
        """A call from some of the inputs. The mask defaults to ones, and the cache to an empty one."""
        first = given[next(iter(self.example))]
        inputs = {name: given.get(name, self._default(name, first, given)) for name in self.example}
        return Call((), self.nested(inputs))

    def nested(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `module`, for anything that is keyed by the flat names."""
        arguments = {name: value for name, value in flat.items() if not name.startswith(_CACHE)}
        if self.is_cached:
            layers = range((len(flat) - len(arguments)) // 2)
            arguments[_CACHE] = [
                {part: flat[f"{_CACHE}_{n}_{part}"] for part in ("key", "value")} for n in layers
            ]
        return arguments

    def _default(self, name: str, first: torch.Tensor, given: Mapping[str, Any]) -> torch.Tensor:
        example = self.example[name]
        if name in ("attention_mask", "token_type_ids") and "input_ids" in given:
            batch, length = given["input_ids"].shape
            length += given[f"{_CACHE}_0_key"].shape[2] if f"{_CACHE}_0_key" in given else 0
            return example.new_full((batch, length), int(name == "attention_mask"))
        if name.startswith(_CACHE):
            example = example[:, :, :0]
        return example.expand(len(first), *example.shape[1:]).clone()

    def from_text(self, text: str) -> Inputs:
        limit = min(self.pretrained.tokenizer.model_max_length, self._max_tokens)
        return self._converted(
            self.pretrained.tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")
        )

    def from_image(self, image: Image.Image) -> Inputs:
        is_grey = getattr(self._vision_config, "num_channels", 3) == 1
        return self._converted(
            self.pretrained.image_processor(image.convert("L" if is_grey else "RGB"), return_tensors="pt")
        )

    def _converted(self, encoded: Mapping[str, Any]) -> Inputs:
        dtype = self.pretrained.module.dtype
        return {
            name: value.to(dtype) if value.is_floating_point() else value
            for name, value in encoded.items()
            if name in self._parameters and torch.is_tensor(value)
        }

    @property
    def _vision_config(self) -> Any:
        return getattr(self._config, "vision_config", None) or getattr(self._config, "encoder", self._config)

    @property
    def _max_tokens(self) -> int:
        limit: int = getattr(self._config.get_text_config(), "max_position_embeddings", None) or 0
        return limit if limit > 0 else 2**31

    def _random_inputs(self, scale: float) -> Inputs:
        main = self.pretrained.module.main_input_name
        tokens = int(scale * min(EXAMPLE_TOKENS, self._max_tokens // 2))
        if main == "input_ids":
            inputs = self._random_text(tokens)
            if "pixel_values" in self._parameters and not self.pretrained.module.can_generate():  # as CLIP
                inputs |= self._random_image(scale)
        elif main == "pixel_values":
            inputs = self._random_image(scale)
        elif main in ("input_values", "input_features"):
            inputs = self._random_sound(main, scale)
        else:
            return {}
        if inputs and "decoder_input_ids" in self._parameters and self._config.is_encoder_decoder:
            inputs["decoder_input_ids"] = self._random_ids(max(1, tokens // 2))
        return inputs

    def _random_ids(self, count: int) -> torch.Tensor:
        words = self._config.get_text_config(decoder=True).vocab_size
        return torch.from_numpy(self._random.integers(min(words, 1000), size=(1, count)))

    def _random_text(self, count: int) -> Inputs:
        """With one token of padding, so that the mask matters."""
        ids, mask = self._random_ids(count), torch.ones(1, count, dtype=torch.int64)
        mask[0, 0 if self.is_cached else -1] = 0
        if not self.is_cached:
            names = getattr(self.pretrained.tokenizer, "model_input_names", _TEXT_INPUTS[:2])
            inputs = dict(zip(_TEXT_INPUTS, (ids, mask, torch.zeros_like(ids)), strict=True))
            return self._converted({name: inputs[name] for name in _TEXT_INPUTS if name in names})
        cached = count // 2
        with torch.no_grad():
            layers = self.module(ids[:, :cached], mask[:, :cached], [])[_CACHE]
        cache = {
            f"{_CACHE}_{n}_{part}": each for n, layer in enumerate(layers) for part, each in layer.items()
        }
        return {"input_ids": ids[:, cached:].clone(), "attention_mask": mask} | cache

    def _random_image(self, scale: float) -> Inputs:
        if self.pretrained.image_processor is not None:
            pixels = self._random.integers(256, size=(int(480 * scale), 640, 3), dtype=np.uint8)
            return self.from_image(Image.fromarray(pixels if scale == 1 else pixels.swapaxes(0, 1)))
        config = self._vision_config
        size = np.broadcast_to(getattr(config, "image_size", 224), 2)
        return self._noise("pixel_values", getattr(config, "num_channels", 3), *size)

    def _random_sound(self, name: str, scale: float) -> Inputs:
        extractor = self.pretrained.feature_extractor
        rate = getattr(extractor, "sampling_rate", 16_000)
        if extractor is not None:
            sound = self._random.normal(0, 0.1, int(rate * scale)).astype(np.float32)
            encoded = extractor(sound, sampling_rate=rate, return_tensors="pt")
            return self._converted({name: encoded[name]})
        if name == "input_values":
            return self._noise(name, int(rate * scale))
        if self._config.model_type == "whisper":
            return self._noise(name, self._config.num_mel_bins, 2 * self._config.max_source_positions)
        return {}

    def _noise(self, name: str, *shape: int) -> Inputs:
        return self._converted({name: torch.from_numpy(self._random.standard_normal((1, *shape)))})
