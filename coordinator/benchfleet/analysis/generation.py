"""Derives the figures of token generation from the time that each token took."""

import numpy as np
from numpy.typing import NDArray

from ..results import Generation
from .summary import stats


def summarise(token_ns: NDArray[np.int64], prompt_tokens: int, tokens: NDArray[np.int64]) -> Generation:
    """Returns the figures of the measured requests, which have a row each. `tokens` has a row for each sequence.

    The pass over the prompt gives the first token, so only the others count as decoding. A rate is all tokens over all
    their time, since a mean of rates would be higher.
    """
    (batch, new_tokens), first_ms, gaps_ms = tokens.shape, token_ns[:, 0] / 1e6, token_ns[:, 1:] / 1e6
    decodes = new_tokens > 1
    return Generation(
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        batch=batch,
        ttft_ms=stats(first_ms),
        itl_ms=stats(gaps_ms.ravel()) if decodes else None,
        tpot_ms=stats(gaps_ms.mean(axis=1)) if decodes else None,
        prefill_tokens_per_s=1000 * batch * prompt_tokens / float(first_ms.mean()),
        decode_tokens_per_s=1000 * batch / float(gaps_ms.mean()) if decodes else None,
        tokens=tokens[0].tolist(),
    )
