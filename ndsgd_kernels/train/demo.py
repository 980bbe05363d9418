"""`ndsgd demo`: the methods side by side on scikit-learn's bundled digits, with wrong labels."""

from pathlib import Path

from sklearn.datasets import load_digits

from ndsgd_kernels.train.compare import compare
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.arrays import from_arrays
from ndsgd_kernels.train.data.samples import Notes
from ndsgd_kernels.train.data.source import assemble
from ndsgd_kernels.train.dataset import encoded
from ndsgd_kernels.train.run_folder import inherited_settings

NOISE = 0.4


def demo(out: Path, overwrite: bool = False) -> str:
    digits = load_digits()
    x, y = digits.images, digits.target
    test = slice(None, None, 4)
    trained = [row for row in range(len(y)) if row % 4]
    arrays = {"x_train": x[trained], "y_train": y[trained], "x_test": x[test], "y_test": y[test]}
    inherited = {} if overwrite else inherited_settings(out)
    config = Config(data="digits", model="mlp", epochs=80, batch_size=64, **inherited)
    source = assemble(Path("digits"), from_arrays(Path("digits"), arrays), config, Notes())
    methods = ("ce", "ndsgd", "d2l", "auto")
    table = compare(config, encoded(source, config), out, methods, [NOISE], [0], overwrite)
    return f"{table}\n\nPlot: {out / f'curves-noise{NOISE:g}.png'}"
