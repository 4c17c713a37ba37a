"""From text to a model's input, through a tokenizer.json."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from strop.data.preprocessing import Preprocessing, require_choice
from strop.data.storage import reading
from strop.errors import StropError, needing
from strop.graph.types import Array
from strop.system.settings import require_count

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

ROLES = ("ids", "mask", "types", "positions")
IGNORED = -100
MOST_BYTES = 1 << 24
_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>")


@dataclass(frozen=True)
class TextPreprocessing(Preprocessing):
    """Each text is cut or padded to `length` tokens."""

    kind = "text"
    suffixes = frozenset({".txt"})

    tokenizer: str = field(repr=False)  # the contents of a tokenizer.json, so that a tuned model needs no other file
    length: int = 128
    roles: tuple[str, ...] = ("ids",)  # which of ROLES each of the model's inputs takes

    def __post_init__(self) -> None:
        require_count("length", self.length, 1, 1 << 20)
        object.__setattr__(self, "roles", tuple(self.roles))
        for role in self.roles:
            require_choice("A text input's role", role, ROLES)

    def encode(self, texts: Sequence[str | Sequence[str]]) -> Array:
        """A batch for `finish`, from texts or pairs of texts: int32 [texts, 3, length] of ids, mask and types."""
        found = self._compiled.encode_batch(texts)
        return np.array([(each.ids, each.attention_mask, each.type_ids) for each in found], np.int32)

    def decode(self, file: BinaryIO) -> Array:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise StropError(f"It is larger than {MOST_BYTES >> 20} MB.", remedy="Put each sample in its own file.")
        sample: Array = self.encode([data.decode("utf-8-sig").replace("\r\n", "\n").strip()])[0]
        return sample

    def finish(self, batch: Array) -> list[Array]:
        positions = np.maximum(batch[:, 1].cumsum(1, np.int32) - 1, 0)
        return [positions if role == "positions" else batch[:, ROLES.index(role)].copy() for role in self.roles]

    @cached_property
    def _compiled(self) -> CompiledTokenizer:
        with needing("text", "Reading text"):
            from tokenizers import Padding, Tokenizer, Truncation
        with reading("the tokenizer"):
            tokenizer = Tokenizer.from_str(self.tokenizer)
            ids = map(tokenizer.compile().token_to_id, _PAD_TOKENS)
            pad = tokenizer.padding or Padding(pad_id=next((each for each in ids if each is not None), 0))
            tokenizer.padding = Padding(pad.direction, pad.pad_id, pad.pad_type_id, pad.pad_token, self.length)
            cut = tokenizer.truncation or Truncation(self.length)
            tokenizer.truncation = Truncation(self.length, cut.strategy, cut.direction)
            return tokenizer.compile()


def next_tokens(batch: Array) -> Array:
    """Targets for a language model, from what `encode` gave: at each place the token that follows, or IGNORED."""
    ids, mask = batch[:, 0], batch[:, 1].astype(bool)
    targets = np.full_like(ids, IGNORED)
    targets[:, :-1] = np.where(mask[:, :-1] & mask[:, 1:], ids[:, 1:], IGNORED)
    return targets
