"""Whether a model's answers changed, by what its task does with its outputs, and not by the product's check.

Each function takes both models' outputs for all samples, and yields for each answer by how many near ties it moved.
"""

import functools

import numpy as np

NEAR_TIE_LOGITS, NEAR_TIE_COSINE, NEAR_TIE_SCORE = 2.0, 0.05, 0.25


def changed(name, reference, candidate):
    """How many answers changed by more than a near tie, and how many there are."""
    task = {"minilm": _neighbours, "whisper": _words, "detr": _objects}.get(name, _classes)
    with np.errstate(all="ignore"):
        moved = np.array(list(task(reference, candidate)))
    return int((~(moved <= 1)).sum()), len(moved)


def _choices(a, b, near_tie):
    """For each row of scores: how far A's choice leads B's, by A's scores."""
    leads = a.max(-1) - np.take_along_axis(a, b.argmax(-1)[:, None], -1)[:, 0]
    return np.where(np.isnan(b).any(-1) | np.isposinf(b).any(-1), np.inf, leads / near_tie)


def _classes(reference, candidate):
    for a, b in zip(reference, candidate, strict=True):
        yield from _choices(a["logits"], b["logits"], NEAR_TIE_LOGITS)


def _neighbours(reference, candidate):
    """Semantic search: for each sentence, the order of the others in an index that A made."""
    a, b = (np.array([each["last_hidden_state"][0].mean(0, float) for each in side]) for side in (reference, candidate))
    a, b = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (a, b))
    for before, after in zip(a @ a.T, b @ a.T, strict=True):
        is_kept = after[:, None] > after[None]
        yield np.where(is_kept, 0, before[:, None] - before[None]).max() / NEAR_TIE_COSINE


@functools.cache
def _whisper():
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval().requires_grad_(False)


def _words(reference, candidate):
    """The decoder's next token, at each place in the transcript that A leads to."""
    import torch

    def logits(encoded, tokens):
        states = torch.from_numpy(encoded["last_hidden_state"].astype(np.float32))
        return _whisper()(encoder_outputs=(states,), decoder_input_ids=torch.tensor([tokens])).logits[0].numpy()

    prompt, end = [50258, 50259, 50359, 50363], 50257  # transcribe English, without time stamps
    for a, b in zip(reference, candidate, strict=True):
        tokens = list(prompt)
        while tokens[-1] != end and len(tokens) < 64:
            tokens.append(int(logits(a, tokens)[-1].argmax()))
        yield from _choices(*(logits(each, tokens[:-1])[len(prompt) - 1 :] for each in (a, b)), NEAR_TIE_LOGITS)


def _objects(reference, candidate):
    """DETR's objects at a threshold of 0.5. One moved if it is on one side of that in A and on the other in B."""

    def decoded(outputs):
        odds = np.exp(outputs["logits"][0].astype(float))
        centres, sizes = np.split(outputs["pred_boxes"][0].astype(float), 2, axis=1)
        return (odds / odds.sum(1, keepdims=True))[:, :-1], centres - sizes / 2, centres + sizes / 2

    for a, b in zip(map(decoded, reference), map(decoded, candidate), strict=True):
        for (scores, low, high), (others, other_low, other_high) in (a, b), (b, a):
            for at, label in zip(*np.nonzero(scores > 0.5), strict=True):
                shared = (np.minimum(high[at], other_high) - np.maximum(low[at], other_low)).clip(0).prod(1)
                overlap = shared / ((high[at] - low[at]).prod() + (other_high - other_low).prod(1) - shared)
                best = np.where(overlap > 0.5, others[:, label], 0).max()
                yield 0 if best > 0.5 else (scores[at, label] - best) / (2 * NEAR_TIE_SCORE)
