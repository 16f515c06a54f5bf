"""Real inputs: scikit-image's photographs, the speech of Debian's pocketsphinx-testdata, and sentences of our own.

Each function yields a name and the model's inputs. With `calibration` it yields other samples of the same kind.
"""

import importlib.resources
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from .exports import DETR_SIZE

PHOTOGRAPHS = """
    astronaut.png chelsea.png coffee.png motorcycle_left.png rocket.jpg camera.png
    coins.png brick.png hubble_deep_field.jpg retina.jpg
""".split()  # noqa: SIM905
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SENTENCES = """
    The new driver made every board in the lab slower.
    A red kite circled above the harvested field until dusk.
    How long should I boil an egg at high altitude?
    Interest rates rose again, and the housing market cooled.
    She tuned the cello twice before the audience came in.
    No.
    The patient was discharged after three days of observation and a course of antibiotics.
    Turn left at the second bridge, then follow the river for about two miles.
    Compilers fuse operations so that intermediate results never leave the cache.
    I would like to return these shoes because they are too small.
    Volcanic ash grounded flights across most of the continent.
    The goalkeeper saved two penalties in the final.
    Please send the signed contract by Friday afternoon.
    Why do cats sleep so much?
    The museum's east wing is closed for repairs until next spring.
    Heavy snow is expected in the mountains, with strong winds from the north overnight.
    He proved the theorem by induction on the number of edges.
    Good morning!
    Add the flour slowly and keep stirring until the sauce thickens.
    The election was decided by fewer than four hundred votes.
    Our train was late, so we missed the last ferry to the island.
    Bees tell each other where the flowers are by dancing.
    The password must have at least twelve characters.
    After the war the old factory became a school, and later a library for the whole valley.
""".strip().splitlines()


def _photographs(calibration, size, mean, deviation, count=None):
    """Those for calibration are mirrored crops of the others."""
    from PIL import Image, ImageOps

    for file in PHOTOGRAPHS[:count]:
        image = Image.open(importlib.resources.files("skimage") / "data" / file).convert("RGB")
        for at, crop in enumerate([0.03, 0.15] if calibration else [0]):
            fitted = ImageOps.fit(ImageOps.mirror(image) if calibration else image, size[::-1], bleed=crop)
            values = (np.asarray(fitted) / 255 - mean) / deviation
            name = Path(file).stem + f"-{at}" * calibration
            yield name, {"image": values.transpose(2, 0, 1)[None].astype(np.float32, order="C")}


def imagenet(calibration):
    return _photographs(calibration, (224, 224), *IMAGENET)


def vit(calibration):
    return _photographs(calibration, (224, 224), 0.5, 0.5)


def detr(calibration):
    return _photographs(calibration, DETR_SIZE, *IMAGENET, count=6)  # those with things that it knows


def sentences(calibration):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    for at, sentence in enumerate(SENTENCES[calibration::2]):
        ids = np.array([tokenizer.encode(sentence.strip()).ids])
        yield f"sentence-{at:02}", {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def speech(calibration):
    from scipy.io import wavfile
    from transformers import WhisperFeatureExtractor

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", "-qq", "pocketsphinx-testdata"], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder], check=True)
        for path in sorted(Path(folder).rglob("*.wav"))[not calibration :: 2]:
            rate, wave = wavfile.read(path)
            features = WhisperFeatureExtractor()(wave / 2**15, sampling_rate=rate, return_tensors="np")
            yield f"{path.parent.name}-{path.stem[-3:]}", {"input_features": features.input_features}
