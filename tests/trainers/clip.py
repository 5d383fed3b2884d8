"""A CLIP-style step on dirty shards: run unbroken, then again from the checkpoint of one step."""

import json
import sys
import zlib
from pathlib import Path

import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather

import shardpipe as sp

BATCH, EPOCHS, SAVED_AT = 8, 2, 3
augment = timm.data.create_transform(32, is_training=True, auto_augment="rand-m9")


def prepare(sample):
    if len(sample["txt"]) < 3:
        raise sp.Skip
    return {**sample, "image": augment(sample["image"])}


def tokenize(batch):
    ids = [[zlib.crc32(word.encode()) % 97 for word in text.split()[:4]] for text in batch["txt"]]
    return {**batch, "ids": torch.tensor(ids)}


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Flatten(), nn.Linear(128, 16))
        self.text = nn.EmbeddingBag(97, 16)

    def forward(self, batch):
        images, texts = (
            torch.cat(all_gather(nn.functional.normalize(each)))
            for each in (self.image(batch["image"]), self.text(batch["ids"]))
        )
        return nn.functional.cross_entropy(10 * images @ texts.T, torch.arange(len(images)))


def train(folder, workers, resume):
    data = sp.open(folder).require("image", "txt").decode({"image": "pil"})
    stream = sp.Stream(
        data,
        batch_size=BATCH,
        shuffle=True,
        drop_last=True,
        max_errors=20,
        transform=prepare,
        batch_transform=tokenize,
    )
    torch.manual_seed(0)
    model, loader, steps = Clip(), sp.Loader(stream, num_workers=workers, timeout=120), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in torch.load("checkpoint.pt").items() if resume else ():
        parts[name].load_state_dict(state)
    network = nn.parallel.DistributedDataParallel(model)
    while loader.epoch < EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            (loss := network(batch)).backward()
            optimizer.step()
            steps.append([batch["__key__"], batch["__filler__"].tolist(), loss.item()])
            if len(steps) == SAVED_AT and not resume and dist.get_rank() == 0:
                torch.save(
                    {name: each.state_dict() for name, each in parts.items()}, "checkpoint.pt"
                )
    weights = zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
    return {"steps": steps, "weights": weights, "stats": loader.stats()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    runs = [train(sys.argv[1], 1, resume=False), train(sys.argv[1], 2, resume=True)]
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(runs))
    dist.destroy_process_group()
