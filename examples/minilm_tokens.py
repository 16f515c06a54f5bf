"""Writes tokens.npz beside this file: "The quick brown fox jumps over the lazy dog." for BERT's vocabulary."""

from pathlib import Path

import numpy as np

ids = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]])
np.savez(Path(__file__).with_name("tokens.npz"), input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
