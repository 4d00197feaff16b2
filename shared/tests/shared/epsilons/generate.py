"""Writes gaussian.csv: epsilon of the repeated Gaussian mechanism, by Google's dp-accounting.

pip install dp-accounting && python generate.py
"""

from itertools import product
from pathlib import Path

import dp_accounting


def row(multiplier: float, participations: int, delta: float) -> str:
    renyi = dp_accounting.rdp.RdpAccountant()
    renyi.compose(dp_accounting.GaussianDpEvent(multiplier), participations)
    # Repeated Gaussians are exactly one Gaussian with less noise.
    exact = dp_accounting.get_epsilon_gaussian(multiplier / participations**0.5, delta)
    return f"{multiplier},{participations},{delta},{exact:.6f},{renyi.get_epsilon(delta):.6f}"


settings = product([0.8, 1, 2, 4, 10, 30], [1, 5, 20, 50], [1e-5, 1e-6, 1e-9])
# Beyond this, epsilon is over 60 and promises nothing.
usual = (each for each in settings if each[1] <= 50 * each[0] ** 2)
lines = ["multiplier,participations,delta,exact,renyi", *(row(*each) for each in usual)]
Path(__file__).with_name("gaussian.csv").write_text("\n".join(lines) + "\n")
