"""python -m bench.accuracy.logistic DATA

The simple alternative on the DINOv2 tasks: a logistic regression whose penalty is tuned by
cross-validation on the given labels.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from bench.accuracy import sets
from bench.accuracy.tasks import TASKS


def main() -> None:
    for name, task in TASKS.items():
        if task.source is sets.dinov2:
            data, labels = task.load(Path(sys.argv[1]), seed=0)
            search = GridSearchCV(LogisticRegression(), {"C": np.logspace(-5, -1, 9)}, cv=3)
            search.fit(data.x.numpy(), labels.numpy())
            accuracy = search.score(data.x_test.numpy(), data.y_test.numpy())
            print(f"{name}: {100 * accuracy:.1f} at C = {search.best_params_['C']:.0e}", flush=True)


if __name__ == "__main__":
    main()
