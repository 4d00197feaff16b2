"""Writes reference.json: scikit-learn's scaling and linear SVM, on the same split in one place."""

import json
import subprocess
from pathlib import Path

import sklearn
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

FEATURES = ["budget", "votes", "audience", "critics"]


def split(films: list[dict[str, float]]) -> tuple[list[list[float]], list[float]]:
    return [[film[name] for name in FEATURES] for film in films], [
        film["hit"] for film in films
    ]


if __name__ == "__main__":
    here = Path(__file__).parent
    films = json.loads(subprocess.check_output(["node", here / "films.mjs"]))
    (x, y), (held_x, held_y) = split(films["training"]), split(films["heldOut"])
    scaler = StandardScaler().fit(x)
    svm = SVC(kernel="linear", C=1).fit(scaler.transform(x), y)
    reference = {
        "scikit-learn": sklearn.__version__,
        "mean": scaler.mean_.tolist(),
        "variance": scaler.var_.tolist(),
        "accuracy": svm.score(scaler.transform(held_x), held_y),
    }
    (here / "reference.json").write_text(json.dumps(reference) + "\n")
