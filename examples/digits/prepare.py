"""Write train.npz and test.npz from the 8x8 handwritten digits that come with scikit-learn."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

digits = load_digits()
x = digits.images[:, None].astype(np.float32)
y = digits.target
order = np.random.default_rng(0).permutation(len(y))
for name, rows in (("test", order[:360]), ("train", order[360:])):
    np.savez(Path(__file__).with_name(f"{name}.npz"), x=x[rows], y=y[rows])
