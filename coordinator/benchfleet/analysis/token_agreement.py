"""Decides whether B would say what A says, from the logits that each gives when it is fed A's tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..results.diff import TokenAgreement

Array = NDArray[Any]

# The mean KL divergence that each precision may have, as a share of A's own from a uniform distribution. That is 7 to 9
# nats for a trained model. As a share, the limit also suits a model that is unsure of everything.
KL_SHARES = {
    "fp32": 1e-6,
    "tf32": 1e-4,
    "fp16": 1e-3,
    "int16": 1e-3,
    "int8 weights": 2e-3,
    "bf16": 4e-3,
    "fp8": 0.018,
    "int8": 0.018,
    "int4": 0.08,
}
LEAST_LIMIT = 1e-9
WORST_POSITION = 20  # times the limit of the mean
NEAR_TIE = 0.1  # in logits. It is wider where B's logits are allowed to differ by more
CLEAR_CHOICE = 1.0


@dataclass(frozen=True)
class _Step:
    """One step of every sequence."""

    kl: Array
    knowledge: Array  # A's divergence from a uniform distribution
    top_b: Array
    shortfall: Array  # how much less A likes B's choice than its own


def first_diverging(a: Array, b: Array) -> tuple[int, int] | None:
    """Returns the step and the sequence at which two batches of tokens first differ."""
    places = np.argwhere((a != b).T)
    return (int(places[0][0]), int(places[0][1])) if len(places) else None


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _compare(logits_a: Array, logits_b: Array) -> _Step:
    a, b = _log_softmax(logits_a), _log_softmax(logits_b)
    p, top_b = np.exp(a), b.argmax(axis=-1)
    return _Step(
        kl=np.where(p == 0, 0, p * (a - b)).sum(axis=-1).clip(0),
        knowledge=np.where(p == 0, 0, p * a).sum(axis=-1) + math.log(a.shape[-1]),
        top_b=top_b,
        shortfall=a.max(axis=-1) - a[np.arange(len(a)), top_b],
    )


def judge(
    logits: Iterable[tuple[Array, Array]],
    tokens_a: Array,
    tokens_b: Array,
    precision: str,
    kl_limit: float | None = None,
    least_top1: float | None = None,
) -> TokenAgreement:
    """Compares A's and B's logits at each step. The tokens are those that each generated freely.

    The verdict rests on the KL divergence, which a near tie hardly moves, and not on equal tokens.
    """
    parting, steps, margin = first_diverging(tokens_a, tokens_b), [], None
    for number, (a, b) in enumerate(logits):
        if a.shape != b.shape:
            return TokenAgreement(False, f"A has a vocabulary of {a.shape[-1]:,} tokens, and B of {b.shape[-1]:,}")
        if not np.isfinite(a.max(axis=-1)).all():
            return TokenAgreement(None, f"A's own logits are NaN or infinite at token {number}")
        if (a.max(axis=-1) - a[np.arange(len(a)), tokens_a[:, number]]).max() > NEAR_TIE:
            why = f"run again, A chooses otherwise at token {number}, so its engine has changed or is erratic"
            return TokenAgreement(None, why, first_diverging=parting and parting[0])
        with np.errstate(all="ignore"):
            steps.append(_compare(a, b))
        if not np.isfinite(steps[-1].kl).all():
            broken = f"B's logits are NaN or infinite at token {number}"
            return TokenAgreement(False, broken, first_diverging=parting and parting[0])
        if parting and parting[0] == number:
            row = a[parting[1]].astype(np.float64)
            margin = float(min(row.max() - row[tokens_b[parting[1], number]], 1e30))
    kl, shortfall = (np.array([getattr(step, name) for step in steps]) for name in ("kl", "shortfall"))
    if kl_limit is None:
        kl_limit = max(KL_SHARES[precision] * float(np.mean([step.knowledge for step in steps])), LEAST_LIMIT)
    # A divergence of d is what random changes of sqrt(2 d) in the logits give.
    tie = max(NEAR_TIE, 2 * math.sqrt(2 * min(float(kl.mean()), kl_limit)))
    found = TokenAgreement(
        ok=True,
        positions=kl.size,
        kl_mean=float(kl.mean()),
        kl_max=float(kl.max()),
        kl_limit=kl_limit,
        top1_percent=100 * float((shortfall == 0).mean()),
        first_diverging=parting and parting[0],
        margin=margin,
        near_tie=None if margin is None else margin <= tie,
    )
    reason = None
    if kl.mean() > kl_limit:
        reason = f"the mean KL divergence is {kl.mean():.3g}, and {kl_limit:.3g} is allowed"
    elif kl.max() > WORST_POSITION * kl_limit:
        worst, allowed = kl.max(axis=1).argmax(), WORST_POSITION * kl_limit
        reason = f"the KL divergence at token {worst} is {kl.max():.3g}, and {allowed:.3g} is allowed"
    elif least_top1 is not None and (agreeing := 100 * float((shortfall <= NEAR_TIE).mean())) < least_top1:
        reason = f"B's likeliest token is A's, or nearly ties with it, at only {agreeing:.4g}% of the positions"
    elif parting and (margin or 0) > max(tie, CLEAR_CHOICE):
        step, sequence = parting
        if steps[step].top_b[sequence] != tokens_b[sequence, step]:
            reason = f"at token {step}, B chose otherwise when it was timed than when it was checked"
    return replace(found, ok=not reason, reason=reason)


def with_cache_check(found: TokenAgreement, logits: Iterable[tuple[Array, Array]]) -> TokenAgreement:
    """Also compares B's logits without its cache and with it.

    Quantised weights are the same both ways, so this shows faults that are far within what they may differ from A by.
    """
    steps = [_compare(uncached, cached) for uncached, cached in logits]
    kl, knowledge = (float(np.mean([getattr(step, name) for step in steps])) for name in ("kl", "knowledge"))
    if kl <= (limit := max(KL_SHARES["int8 weights"] * knowledge, LEAST_LIMIT)):
        return found
    reason = f"B's cached steps have a KL divergence of {kl:.3g} from its own pass without a cache"
    return replace(found, ok=False, reason=f"{reason}, and {limit:.3g} is allowed; its cache or positions are wrong")
