"""A user's statistic. Its bytes name its stored values, so they must never change."""

import numpy as np


def stretch(z, h, power=1):
    return float(np.mean((np.linalg.norm(h, axis=1) / np.linalg.norm(z, axis=1)) ** power))
