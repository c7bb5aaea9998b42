"""How tokens are chosen: the part of Transformers' `GenerationConfig` that runs in fixed shapes."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from transformers import GenerationConfig

_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
# Settings that would change the tokens and are not offered, each with the value that turns it off.
_NOT_OFFERED = {
    "num_beam_groups": 1,
    "typical_p": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("penalty_alpha", "renormalize_logits", "remove_invalid_values", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h")),
    **dict.fromkeys(("stop_strings", "max_time", "dola_layers", "watermarking_config")),
}
_RANGES = {
    **dict.fromkeys(
        ("num_beams", "num_return_sequences"),
        ("a whole number from 1", lambda value: type(value) is int and value >= 1),
    ),
    **dict.fromkeys(
        ("top_k", "no_repeat_ngram_size", "min_length", "min_new_tokens"),
        ("a whole number from 0", lambda value: type(value) is int and value >= 0),
    ),
    **dict.fromkeys(("temperature", "repetition_penalty"), ("above 0", lambda value: value > 0)),
    **dict.fromkeys(("top_p", "min_p"), ("from 0 to 1", lambda value: 0 <= value <= 1)),
    "early_stopping": ('true, false or "never"', lambda value: value in (True, False, "never")),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Names, meanings and defaults are those of `GenerationConfig`."""

    eos_token_id: tuple[int, ...] = ()
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name, (expected, is_valid) in _RANGES.items():
            if not is_valid(getattr(self, name)):
                raise ValueError(f"`{name}` must be {expected}, but is {getattr(self, name)!r}.")
        if self.do_sample and self.num_beams > 1:
            raise ValueError("Sampling within a beam search is not offered. Set `do_sample` to false, or use one beam.")
        if not self.do_sample and self.num_return_sequences > self.num_beams:
            raise ValueError(
                f"`num_return_sequences={self.num_return_sequences}` needs `do_sample` set to true, or at least as many"
                f" beams, but `num_beams` is {self.num_beams}."
            )

    @property
    def slots_per_prompt(self) -> int:
        """How many slots of a search a prompt takes. Each sample has its own, while one holds all beams."""
        return self.num_return_sequences if self.do_sample else 1

    @classmethod
    def of(cls, config: GenerationConfig, **overrides: Any) -> "Settings":
        """The model's settings under the overrides, of which `None` gives the default. None is ever ignored."""
        offered = [field.name for field in fields(cls)]
        if unknown := sorted(overrides.keys() - {*offered, *_NOT_OFFERED}):
            raise ValueError(f"The generation setting `{unknown[0]}` is not offered. These are: {', '.join(offered)}.")
        values = {name: value for name, value in (vars(config) | overrides).items() if value is not None}
        if not values.get("do_sample"):
            if idle := sorted(_SAMPLING & overrides.keys() & values.keys()):
                raise ValueError(f"`{idle[0]}` applies only to sampling. Set `do_sample` to true, or leave it out.")
            values = {name: value for name, value in values.items() if name not in _SAMPLING}
        for name, off in _NOT_OFFERED.items():
            if values.get(name, off) not in (off, []):
                source = "" if name in overrides else ", from the model's generation config,"
                raise ValueError(f"`{name}={values[name]!r}`{source} is not offered. Set it to null to go without.")
        if "min_new_tokens" in values:  # it takes precedence in Transformers
            values.pop("min_length", None)
        for name in ("eos_token_id", "suppress_tokens"):
            tokens = values.get(name, ())
            values[name] = (tokens,) if isinstance(tokens, int) else tuple(tokens)
        return cls(**{name: values[name] for name in offered if name in values})
