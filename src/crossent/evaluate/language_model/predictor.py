"""A model's own forward pass, and what is known to make it depend on the batch."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from crossent.evaluate.language_model.batches import Batch
from crossent.evaluate.language_model.loading import Loaded


class Predictor:
    """Runs a model that is in evaluation mode. Making one tries the model on a few tokens."""

    def __init__(self, loaded: Loaded) -> None:
        self.model, self._callable = loaded.model, loaded.wrapped
        model = self.model
        parameters = inspect.signature(model.forward).parameters.values()
        takes_it = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
        self._options = {"return_dict": True} | ({"use_cache": False} if takes_it else {})
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        self.embeddings: int = model.get_input_embeddings().weight.shape[0]
        self.classes = self._check_causal(loaded.name)

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """The batch on the model's device. A prompt that rows share is encoded here, once."""
        inputs: dict[str, Any] = {
            name: x.to(self.device, self.model.dtype if x.is_floating_point() else None)
            for name, x in batch.inputs.items()
        }
        if batch.encoder_rows is not None:
            rows, mask = batch.encoder_rows.to(self.device), inputs["attention_mask"]
            encoded = self.model.get_encoder()(inputs.pop("input_ids"), attention_mask=mask)[0]
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded[rows])
            inputs["attention_mask"] = mask[rows]
        return inputs | self._options

    def logits(self, arguments: dict[str, Any]) -> Any:
        return self._callable(**arguments).logits

    @property
    def rounding(self) -> float:
        """The relative precision of its coarsest type."""
        types = {weight.dtype for weight in self.model.parameters() if weight.is_floating_point()}
        if torch.is_autocast_enabled(self.device.type):
            types.add(torch.get_autocast_dtype(self.device.type))
        return max(torch.finfo(dtype).eps for dtype in {torch.float32, *types})

    @property
    def rounds_coarsely(self) -> bool:
        """In 16 bits, any other order of arithmetic gives visibly different figures."""
        return self.rounding > torch.finfo(torch.float32).eps

    def reads_whole_input(self, part: nn.Module) -> bool:
        """Whether `part` treats a token by what else is in the call, in ways a trial could miss.

        Dynamic quantisation scales by the largest value, and an activated LoRA starts at the last
        place where its tokens stand.
        """
        adapters = getattr(self.model, "peft_config", {}).values()
        activated = any(getattr(config, "alora_invocation_tokens", None) for config in adapters)
        kinds = ("torch.ao.", "peft.") if activated else ("torch.ao.",)
        return any(type(module).__module__.startswith(kinds) for module in part.modules())

    def changes_with_length(self, longest: int) -> bool:
        """LongRoPE turns all positions differently once any row passes the original context."""
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        if "longrope" not in str(rope) or not isinstance(rope, dict):
            return False
        return bool(longest > rope.get("original_max_position_embeddings", 0))

    def _check_causal(self, name: str) -> int:
        """Refuse a model that sees later tokens. Gives its number of classes."""
        # Two rows that agree in their first half.
        tokens = (torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]]) % self.embeddings).to(self.device)
        inputs: dict[str, Tensor] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.model.config.is_encoder_decoder:
            inputs |= {"input_ids": tokens[[0, 0]], "decoder_input_ids": tokens}
        # Without its wrapper: an activated LoRA looks ahead for the rest of its tokens.
        logits = self.model(**inputs, **self._options).logits.float()
        tolerance = max(1e-4, 8 * self.rounding) * logits.nan_to_num(0.0, 0.0, 0.0).abs().max()
        if ((logits[0, :2] - logits[1, :2]).abs() > tolerance).any():
            raise ValueError(f"{name} is not a causal model: it sees the tokens that it predicts")
        return int(logits.shape[-1])
