"""The data, the model and the loss of FLamby's heart-disease benchmark."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import fedloom

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
UNUSED = ["slope", "ca", "thal"]


def hospitals(folder: str, pooled: bool = False) -> fedloom.Data:
    """Each hospital's patients, scaled by its training rows. If `pooled`, each trains on those of all four."""
    table = pd.concat([read(folder, name) for name in HOSPITALS], ignore_index=True)
    x = pd.get_dummies(table[COLUMNS], columns=["cp", "restecg"], drop_first=True).astype(float)
    ill = table["ill"].to_numpy()
    hospital = table["hospital"].to_numpy()
    trains = table["trains"].to_numpy()

    def scaled(rows: pd.DataFrame, by: pd.DataFrame) -> pd.DataFrame:
        return (rows - by.mean()) / (by.std() + 1e-9)

    own = pd.concat([scaled(x[hospital == name], x[trains & (hospital == name)]) for name in HOSPITALS])
    train = (own[trains].to_numpy(), ill[trains])
    clients = hospital[trains]
    if pooled:
        rows = np.tile(np.flatnonzero(trains), len(HOSPITALS))
        train = (scaled(x, x[trains]).to_numpy()[rows], ill[rows])
        clients = np.repeat(HOSPITALS, trains.sum())
    test = (own[~trains].to_numpy(), ill[~trains])
    return fedloom.Data(train, test, clients=clients, test_clients=hospital[~trains], labels=["healthy", "ill"])


def read(folder: str, hospital: str) -> pd.DataFrame:
    """One hospital's complete rows, with whether each patient is ill, and whether it is among the 66% that train."""
    file = Path(folder, f"processed.{hospital}.data")
    if not file.is_file():
        raise fedloom.InputError(f"There is no {file.absolute()}. The sweep's file says where to get it.")
    table = pd.read_csv(file, names=[*COLUMNS, *UNUSED, "num"], na_values="?").drop(columns=UNUSED).dropna()
    ill = (table["num"] > 0).astype(int)
    # Switzerland has too few healthy patients to put some on each side.
    classes = ill if np.bincount(ill, minlength=2).min() > 2 else None
    training, _ = train_test_split(table.index, train_size=0.66, random_state=43, stratify=classes)
    return table.assign(ill=ill, hospital=hospital, trains=table.index.isin(training))


class LogisticRegression(nn.Module):
    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.linear = nn.Linear(spec.input_shape[0], 1)

    def forward(self, x: Tensor) -> Tensor:
        probability: Tensor = self.linear(x).sigmoid()
        return probability


def cross_entropy(probabilities: Tensor, ill: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy(probabilities[:, 0], ill.float())
