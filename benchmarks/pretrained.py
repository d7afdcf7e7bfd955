"""LoRA on Banking77: a round's speed against a hand-written peft loop, and federated accuracy against pooled.

python -m benchmarks.pretrained DATA speed
python -m benchmarks.pretrained DATA accuracy [STEPS]     # a client's steps in a round; default: one epoch
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

import fedloom
from fedloom.data.preparation import prepare
from fedloom.engine.run import Run
from fedloom.options.loading import load_experiment
from fedloom.storage.store import Store

EXAMPLE = Path(__file__).parent.parent / "examples/banking77.yaml"
REPEATS = 3


def banking77(folder, overrides=None):
    paths = {"data.source.path": folder / "train.csv", "data.source.test_path": folder / "test.csv"}
    return load_experiment(EXAMPLE, paths | (overrides or {}))


def five_intents(data, folder):
    """Copy the rows of the first five intents to `folder`."""
    train, test = (pd.read_csv(data / "banking77" / name) for name in ("train.csv", "test.csv"))
    for name, rows in ("train.csv", train), ("test.csv", test):
        rows[rows.category.isin(train.category.unique()[:5])].to_csv(folder / name, index=False)
    return folder


def hand_written(options, shards):
    """A function that runs one round of FedAvg as a user of peft would write it, on rows that are already ids."""
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model.name)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(options.model.name, num_labels=5)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    ids = tokenizer(list(shards.train.x))["input_ids"]
    labels = torch.tensor(shards.train.y)
    offsets = shards.train.offsets

    def run_round():
        start = torch.nn.utils.parameters_to_vector(trained).detach()
        mean = torch.zeros_like(start)
        for client, size in enumerate(shards.train.sizes.tolist()):
            torch.nn.utils.vector_to_parameters(start.clone(), trained)
            optimizer = torch.optim.Adam(trained, options.train.optimizer.learning_rate)
            for rows in (torch.randperm(size) + offsets[client]).split(options.train.batch_size):
                batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
                optimizer.zero_grad()
                model(**batch, labels=labels[rows]).loss.backward()
                optimizer.step()
            mean += torch.nn.utils.parameters_to_vector(trained).detach() * size / len(ids)
        torch.nn.utils.vector_to_parameters(mean, trained)

    return run_round


def speed(data):
    """CPU seconds for a round without its evaluation, on one thread, taken in turn."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        options = banking77(five_intents(data, Path(folder)), {"data.subset": 0.5})
        shards = prepare(options.data, options.seed, Store.at())
    run = Run(options, shards)
    rounds = {"fedloom": lambda: (run.train(), run.aggregate()), "by hand": hand_written(options, shards)}
    seconds = {name: [] for name in rounds}
    for _ in range(REPEATS):
        for name, run_round in rounds.items():
            start = time.process_time()
            run_round()
            seconds[name].append(round(time.process_time() - start, 2))
    return seconds | {"speedup": statistics.median(seconds["by hand"]) / statistics.median(seconds["fedloom"])}


def accuracy(data, steps=None):
    """The test accuracy on all intents after the same number of steps, by four clients and by one."""
    scores = {}
    for name, clients in ("federated", 4), ("pooled", 1):
        overrides = {"data.partition.clients": clients, "evaluation.every": 4}
        overrides |= {"train.steps": int(steps) * 4 // clients} if steps else {}
        scores[name] = fedloom.simulate(banking77(data / "banking77", overrides)).history["test_accuracy"].iloc[-1]
    return scores


if __name__ == "__main__":
    data, which, *arguments = sys.argv[1:]
    print(json.dumps({"speed": speed, "accuracy": accuracy}[which](Path(data), *arguments)))
