"""`ndsgd predict`: a trained model's labels for new samples, with their probabilities."""

from typing import Any

from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.data.samples import Samples
from ndsgd_kernels.train.spreadsheet import as_text

# Past this many classes a column for each helps nobody, and the likeliest few are listed.
MOST_CLASS_COLUMNS, LIKELIEST = 30, 5


def predictions(classifier: Classifier, samples: Samples) -> list[dict[str, Any]]:
    """The rows of the table, in the order of the samples."""
    names, table = [as_text(name) for name in classifier.classes], []
    for sample, chances in zip(samples.ids, classifier.probabilities_of(samples), strict=True):
        best, *others = (-chances).argsort()[:LIKELIEST]
        row = {
            "sample": as_text(str(sample)),
            "label": names[best],
            "probability": f"{chances[best]:.4f}",
        }
        if len(names) <= MOST_CLASS_COLUMNS:
            for name, chance in zip(classifier.classes, chances, strict=True):
                row[as_text(f"p({name})")] = f"{chance:.4f}"
        else:
            for rank, number in enumerate(others, 2):
                row |= {
                    f"label {rank}": names[number],
                    f"probability {rank}": f"{chances[number]:.4f}",
                }
        table.append(row)
    return table
