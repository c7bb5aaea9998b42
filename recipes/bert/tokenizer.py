"""Trains BERT's kind of tokenizer, the same one every time."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import BertTokenizerFast

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def train_vocabulary(texts: Callable[[], Iterable[str]], size: int) -> list[str]:
    """Lower-case WordPiece tokens in the order of their ids. `texts` is read twice."""
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    characters: set[str] = set()
    for text in texts():
        characters.update(text)
    words = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(f"a{' a'.join(characters)}"))
    # The trainer would number these in hash order, and it breaks ties between merges by those numbers.
    endings = sorted({f"##{character}" for word, _ in words for character in word[1:]})
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=_SPECIAL + endings, show_progress=False)
    tokenizer.train_from_iterator(texts(), trainer)
    ids = tokenizer.get_vocab()
    return sorted(ids, key=ids.__getitem__)


def from_vocabulary(tokens: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(tokens) + "\n", encoding="utf-8")
        tokenizer = BertTokenizerFast.from_pretrained(folder, do_lower_case=True)
    tokenizer.name_or_path = ""
    return tokenizer
