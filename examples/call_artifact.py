"""Call MiniLM's artifact with NumPy alone: python examples/call_artifact.py FOLDER"""

import argparse
from pathlib import Path

import numpy as np

import torchkiln

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    model = torchkiln.load(folder / "minilm.kiln")
    tokens = np.load(folder / "minilm-inputs.npz")
    states = model(**tokens).last_hidden_state
    embedding = states[tokens["attention_mask"] == 1].mean(axis=0)
    print(f"The sentence's embedding has {embedding.size} numbers, from {embedding[:3]} on.")
