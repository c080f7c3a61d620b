"""Trains several models on two ranks in one launch, and records each rank's samples. The first model is resumed."""

import json
import sys
from pathlib import Path

import torch

from tests.train import tiny
from train.data import loader
from train.engine import loop
from train.engine.train_step import TrainStep

data, directory, vgg, *models = sys.argv[1:]
original_create_fabric = loop.create_fabric
original_step = TrainStep.__call__
fabrics = []
records = {}


def get_shared_fabric(hardware):
    if not fabrics:
        fabrics.append(original_create_fabric(hardware))
        return fabrics[0]
    fabrics[0].launch = fabrics[0].barrier
    fabrics[0].barrier()  # the first rank has written the checkpoint that both will read
    return fabrics[0]


def record_batches(sampler, *arguments):
    for keys, batch in original_load(sampler, *arguments):
        if isinstance(sampler, loader.TrainingSampler):
            records["sample_indices"] += map(int, keys)
        yield keys, batch


def record_step(self, batches, progress, steps):
    terms = original_step(self, batches, progress, steps)
    records["parameters"] = torch.cat([values.flatten() for values in self.task.parameters()]).double().sum().item()
    return terms


loop.create_fabric, TrainStep.__call__ = get_shared_fabric, record_step
original_load, loader.load_keyed_batches = loader.load_keyed_batches, record_batches
for model in models:
    records["sample_indices"] = []
    extra_options = ("--set", "adversary_after=0") if model in ("base", "zhang") else ()
    for steps in (1, 2) if model == models[0] else (2,):
        tiny.fit_model(
            model,
            data,
            Path(directory, model),
            "--devices",
            2,
            *extra_options,
            steps=steps,
            batch_size=4,
            perceptual=vgg,
        )
    Path(directory, f"{model}-{fabrics[0].global_rank}.json").write_text(json.dumps(records))
