"""What each process runs. It is apart from the tests, so that they need not import transformers."""

import torch

import qmoe
from qmoe.distributed import ExpertParallel


def logits_in_steps(rank, folders, ids):
    found, ids = [], torch.tensor(ids)
    for folder in folders:
        model, cache = qmoe.load(folder, parallel=ExpertParallel()), qmoe.KVCache()
        found.append(torch.cat([model(chunk, cache) for chunk in ids.split([11, 1, 1], 1)], 1))
    return [logits.tolist() for logits in found]
