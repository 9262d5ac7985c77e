"""What several notebooks study: the trained digit networks, and their tables of worst margins."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aegislib.devices import best_device
from aegislib.images.ball import Ball
from aegislib.images.classifier import classifier_from, classifier_tensors
from aegislib.images.margins import MarginBank
from aegislib.images.mnist import Images, load_digits
from aegislib.images.training import train_digits

Tensors = dict[str, Tensor]


def digits(dataset: str, part: str, rows: int | None = None) -> Images:
    """The first `rows` of a fixed shuffle of one split. MNIST is stored writer by writer, so its head is no sample."""
    images = getattr(load_digits(dataset), part)
    chosen = torch.randperm(len(images.y), generator=torch.Generator().manual_seed(0))[:rows]
    return Images(images.x[chosen], images.y[chosen]).to(best_device())


def digit_pair(dataset: str, pair: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Two digits as a table of pixels, with its labels: their training and validation images, and their test images."""
    data, tables = load_digits(dataset), []
    for parts in ((data.train, data.validation), (data.test,)):
        x, y = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
        tables.append((x[np.isin(y, pair)].reshape(-1, 784), y[np.isin(y, pair)]))
    return tables


def network(weights: Tensors) -> Any:
    """The network without its thresholds."""
    return classifier_from(weights).network.to(best_device())


def trained_weights(dataset: str, **training: Any) -> Tensors:
    return classifier_tensors(train_digits(digits(dataset, "train"), **training))


def margin_table(weights: Tensors, dataset: str, part: str, rows: int, eps: float, steps: int) -> Tensors:
    """`clean` and `worst` margins (rows, 10) and the labels `y`, from nine targeted attacks on each image."""
    bank = MarginBank(network(weights), *digits(dataset, part, rows), Ball(eps), seed=steps).fill(steps if eps else 0)
    return {"clean": bank.clean, "worst": bank.worst, "y": bank.y}
