"""A dataset of tokens, a training step and a metric."""

from tests.helpers import numbered


def prepare(folder):
    numbered(folder / "tokens", 300)

    def train_step(batch):
        assert batch["input_ids"][:, 0].tolist() == batch["number"].tolist()

    return {"train_step": train_step, "is_correct": lambda batch: batch["number"] % 3 == 0}
