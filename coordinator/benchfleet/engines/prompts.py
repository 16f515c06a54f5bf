"""Makes a prompt's token ids: from a length, from ids, or from text by the model's own tokenizer."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput

from ..formats import text
from .decoder_files import DecoderFiles
from .setup import Generate

DEFAULT_TOKENS = 128
Rows = list[list[int]]  # a row for each sequence of the batch


def prompt(
    generate: Generate, files: DecoderFiles, batch: int, vocabulary: int | None, seed: int, start: int | None = None
) -> Rows:
    """Returns the prompt of each sequence. Random ones differ, and any other is repeated.

    `start` is the token that a decoder with an encoder begins with. Text then gets that, and no other special token.
    """
    if generate.prompt is None:
        if vocabulary is None:
            raise BadInput("the model does not tell its vocabulary's size; give generate.prompt", "missing_argument")
        draw, count = random.Random(seed).random, generate.prompt_tokens or DEFAULT_TOKENS  # the same in any Python
        return [[int(draw() * vocabulary) for _ in range(count)] for _ in range(batch)]
    if isinstance(generate.prompt, str):
        ids = _tokenise(generate.prompt, files.beside("tokenizer.json"), special=start is None)
        ids = ids if start is None or ids[0] == start else [start, *ids]
    else:
        ids = generate.prompt
    if outside := [token for token in ids if not 0 <= token < (vocabulary or 2**31)]:
        limit = f", whose ids are 0 to {vocabulary - 1:,}" if vocabulary else ""
        raise BadInput(f"generate.prompt: the token {outside[0]} is outside the vocabulary{limit}", "invalid_value")
    return [ids] * batch


def start_tokens(config: dict[str, Any]) -> list[int]:
    """Returns what the decoder of an encoder-decoder begins with. For Whisper that says the language and the task."""
    start = config.get("decoder_start_token_id", config.get("bos_token_id"))
    forced = config.get("forced_decoder_ids") or []
    tokens: list[Any] = [start, *(pair[-1] for pair in forced if isinstance(pair, list) and pair)]
    return list(itertools.takewhile(lambda token: type(token) is int, tokens))  # a language to detect is null


def _tokenise(prompt: str, path: Path | None, special: bool) -> list[int]:
    if path is None:
        message = "generate.prompt is text, and there is no tokenizer.json beside the model"
        raise BadInput(f"{message}; put it there, or give a list of token ids", "not_found")
    from tokenizers import Tokenizer

    text.refuse_lfs_pointer(path)
    content = text.read(path)
    try:
        tokenizer: Any = Tokenizer.from_str(json.dumps(json.loads(content) | {"truncation": None, "padding": None}))
        if hasattr(tokenizer, "compile"):  # from release 1.0
            tokenizer = tokenizer.compile()
        ids = [int(token) for token in tokenizer.encode(prompt, add_special_tokens=special).ids]
    except Exception as error:  # the library raises no narrower kind
        raise BadInput(f"{path} cannot tokenise the prompt: {error}", "invalid_file") from None
    if not ids:
        raise BadInput("generate.prompt: the tokenizer makes no token of it", "invalid_value")
    return ids
