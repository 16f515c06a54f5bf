"""Holds generated tokens against transformers' own, and the check of tokens against forms whose faults are known."""

import shutil
import sys
from collections.abc import Iterator

import benchfleet
from common import Row, in_a_new_home
from corpus import decoder_forms, decoders
from corpus.decoder_forms import FAULTS, QUANTISED

ONCE = {"timing.warmup": "0", "timing.iterations": 1, "options.threads": 1, "generate.new_tokens": decoders.NEW_TOKENS}
PROMPTS = decoders.PROMPT, "In a shocking finding, scientists discovered a herd of"


def tokens() -> Iterator[Row]:
    for name in decoders.REPOSITORIES:
        folder, expected = decoders.expected(name)
        speech = {"inputs.input_features.file": folder / "speech.npy"}
        values = ONCE | (speech if "whisper" in name else {"generate.prompt": decoders.PROMPT})
        for engine in {"engine": "onnxruntime"}, {"engine": "openvino", "options.precision": "fp32"}:
            with in_a_new_home(), benchfleet.connect() as client:
                (run,) = client.run(decoders.optimum(name), values | engine).runs
            same = sum(ours == theirs for ours, theirs in zip(run.generation.tokens, expected["tokens"], strict=True))
            yield Row(f"{name} on {run.engine}: tokens as transformers'", same, least=decoders.NEW_TOKENS)


def token_faults() -> Iterator[Row]:
    for name in "distilgpt2", "smollm2":
        with in_a_new_home(), benchfleet.connect() as client:
            yield from _forms(client, name)


def _forms(client: benchfleet.Client, name: str) -> Iterator[Row]:
    """Checks each precision against the float model, as it is and with each fault, on each prompt."""
    source = decoders.optimum(name)

    def runs(model: object) -> list[benchfleet.Run]:
        return client.run(model, ONCE | {"collect.logits": True}, sweep={"generate.prompt": PROMPTS}).runs

    def row(what: str, model: object, **limit: float) -> Row:
        found = [client.diff(a, b).generation for a, b in zip(references, runs(model), strict=True)]
        print(what, *(each.reason for each in found), sep="\n  ", file=sys.stderr)
        detail = "; ".join(f"KL {each.kl_mean:.2g} of {each.kl_limit:.2g}" for each in found)
        return Row(f"{name}, {what}: prompts that pass", sum(each.ok for each in found), detail, **limit)

    references = runs(source)
    if name == "smollm2":
        yield row("onnxruntime-genai's int4", decoders.genai())
    for fault in None, *FAULTS:
        faulty = decoder_forms.plant(source, fault, fault) if fault else source
        if fault:
            yield row(f"fp32, {fault}", faulty, most=0)
        for form in QUANTISED:
            limit = {} if "int8" not in form else {"most": 0} if fault else {"least": len(PROMPTS)}
            yield row(f"{form}, {fault or 'sound'}", decoder_forms.quantise(faulty, form, form), **limit)
            shutil.rmtree(form)
