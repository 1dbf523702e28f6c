"""The example of a language model on a tiny one with seeded weights. It prints the losses as its last line."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np

CONFIG = {"vocab_size": 32, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 3, "num_key_value_heads": 1, "rms_norm_eps": 1e-5, "rope_theta": 100}
CONFIG |= {"tie_word_embeddings": True}

if __name__ == "__main__":
    example, rng = runpy.run_path(sys.argv[1]), np.random.default_rng(0)
    weights = {name: rng.standard_normal(x.shape) / 2 for name, x in example["Llama"](CONFIG).state_dict().items()}
    tokens = rng.integers(32, size=example["BATCH"] * (example["LENGTH"] + 1))
    print(json.dumps(example["fine_tune"](CONFIG, weights, tokens, Path(sys.argv[2]))))
