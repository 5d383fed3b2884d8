"""Train a tiny CTC speech recogniser from shards.

    python -m shardpipe.demo.train shards/train-clean-100 --checkpoint run.pt
    torchrun --nproc-per-node 2 -m shardpipe.demo.train shards/train-clean-100

Run again after a kill, it continues from its checkpoint and, on the CPU, reaches the same weights.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardpipe as sp
from shardpipe.demo.made_up import ALPHABET
from shardpipe.speech import LogMel

BLANK = len(ALPHABET)
EPOCHS = 5
MELS = 80


class Recogniser(nn.Module):
    """Three convolutions from log-mel frames to characters, at half the frame rate."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(MELS, width, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv1d(width, width, 3, padding=1),
            nn.GELU(),
            nn.Conv1d(width, BLANK + 1, 1),
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map `[B, T, mels]` to log-probabilities `[T/2, B, characters]` and their lengths."""
        frames = nn.functional.layer_norm(features, [MELS])
        scores = self.layers(frames.transpose(1, 2)).permute(2, 0, 1)
        return scores.log_softmax(2), (lengths + 1) // 2


def train(
    datasets: list[str],
    epochs: int = EPOCHS,
    checkpoint: Path | None = None,
    checkpoint_every: int = 100,
) -> None:
    """Train, and print each epoch's loss, one decoded example and the time spent waiting."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if distributed := "RANK" in os.environ:  # set by torchrun
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_first = not distributed or dist.get_rank() == 0
    torch.set_num_threads(1)  # a model this small gains nothing from the loader's cores
    torch.manual_seed(0)

    stream = sp.Stream(sp.open(datasets), batch_size=8, shuffle=True, transform=LogMel(n_mels=MELS))
    loader = sp.Loader(stream, num_workers=1, device=device)
    model = Recogniser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
        if is_first:
            print(f"Resumed from {checkpoint}")
    network = nn.parallel.DistributedDataParallel(model) if distributed else model

    batch = None
    for epoch in range(loader.epoch, epochs):
        losses = []
        for step, batch in enumerate(loader, 1):
            scores, lengths = network(batch["features"], batch["features_lengths"])
            loss = ctc_loss(scores, lengths, batch["text"])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
            epoch_is_over = loader.epoch > epoch
            if checkpoint and is_first and (epoch_is_over or step % checkpoint_every == 0):
                save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        if is_first:
            print(f"epoch {epoch + 1}/{epochs}  loss {torch.stack(losses).mean():.3f}", flush=True)

    if is_first and batch is not None:
        scores, lengths = model(batch["features"], batch["features_lengths"])
        print(f"said:  {batch['text'][0]}\nheard: {decode(scores[: lengths[0], 0])}")
        print(f"Training waited for the loader {loader.stats()['wait_share']:.0%} of the time.")
    loader.close()
    if distributed:
        dist.destroy_process_group()


def ctc_loss(scores: Tensor, lengths: Tensor, texts: list[str]) -> Tensor:
    """Return the mean loss per character, leaving out those that the alphabet lacks."""
    labels = [[ALPHABET.index(each) for each in text.upper() if each in ALPHABET] for text in texts]
    targets = torch.tensor(list(itertools.chain(*labels)), dtype=torch.long, device=scores.device)
    sizes = torch.tensor([len(each) for each in labels])
    return nn.functional.ctc_loss(scores, targets, lengths, sizes, BLANK, zero_infinity=True)


def decode(scores: Tensor) -> str:
    """Read the likeliest character of each frame, without repeats and blanks."""
    labels = scores.argmax(1).unique_consecutive().tolist()
    return "".join(ALPHABET[label] for label in labels if label != BLANK)


def save(state: dict[str, Any], path: Path) -> None:
    """Replace the checkpoint in one step, so that a kill leaves the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f"{path.name}.tmp")
    with staged.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    staged.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny CTC speech recogniser from shards.")
    parser.add_argument("datasets", nargs="+", metavar="DATASET")
    parser.add_argument("--epochs", type=int, default=EPOCHS, metavar="N")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="save to and resume from")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.checkpoint_every) < 1:
        parser.error("--epochs and --checkpoint-every must be at least 1")
    try:
        train(**vars(arguments))
    except (sp.ShardpipeError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
