"""`ndsgd demo`: the methods side by side on scikit-learn's bundled digits, with wrong labels."""

from pathlib import Path

from sklearn.datasets import load_digits

from ndsgd_kernels.train.compare import compare
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.arrays import from_arrays

NOISE = 0.4


def demo(out: Path, overwrite: bool = False) -> str:
    digits = load_digits()
    x, y = digits.images, digits.target
    test = slice(None, None, 4)
    trained = [row for row in range(len(y)) if row % 4]
    arrays = {"x_train": x[trained], "y_train": y[trained], "x_test": x[test], "y_test": y[test]}
    config = Config(data="digits", model="mlp", epochs=80, batch_size=64)
    methods = ("ce", "ndsgd", "d2l", "auto")
    table = compare(
        config, from_arrays(Path("digits"), arrays), out, methods, [NOISE], [0], overwrite
    )
    return f"{table}\n\nPlot: {out / f'curves-noise{NOISE:g}.png'}"
