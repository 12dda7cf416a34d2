"""How well each order mixes a lake that is stored class by class, as ImageNet is. No file is read.

The planner gets made-up samples of 150 KB. Beside the classes in a step, it gives the held-out loss of a linear
classifier after one epoch of plain SGD, on features that are scattered around one point for each class.
"""

from types import SimpleNamespace

import numpy as np
import torch
from common import arguments, print_table

from packlake import Bucket
from packlake._plan.order.blocks.route import BlockSlots, arrange_blocks
from packlake._plan.order.blocks.schedule import BlockSchedule, LanePlanner
from packlake._plan.order.mixing import BucketSlots, CandidatePool
from packlake._plan.order.schedule import Schedule

STEP_ROWS, FEATURES, SAMPLE_BYTES = 256, 32, 150_000


def steps_of(count, shuffle, ranks):
    """Return the numbers of the samples in each step of an epoch, over all ranks."""
    pool = CandidatePool(Bucket(256, 256), 0, 0, count, count)
    slots, layout = (
        BucketSlots([pool], [count], seed=0, shuffle=bool(shuffle)),
        ([pool.bucket], [count], [STEP_ROWS // ranks], ranks),
    )
    schedule = Schedule(*layout, shuffle=bool(shuffle))
    if shuffle == "blocks":
        table = arrange_blocks(np.arange(count), np.full(count, SAMPLE_BYTES), [pool], seed=0)
        slots = BlockSlots(slots, [SimpleNamespace(table=table, count=int(table[1].max()) + 1)])
        schedule = BlockSchedule(*layout, lane_planner=LanePlanner([slots], seed=0))
    steps = list(schedule.steps(schedule.start_of(0)))
    by_rank = [[schedule.share(step, rank).slots(count) for step in steps] for rank in range(ranks)]
    return [slots.picks(0, np.concatenate(of_step))[:, 1] for of_step in zip(*by_rank, strict=True)]


def held_out(steps, labels, features, tests, test_labels):
    """Train for one epoch with a rate that falls to 0, and return the loss and the accuracy."""
    model = torch.nn.Linear(FEATURES, int(labels.max()) + 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    for number, rows in enumerate(steps):
        torch.nn.functional.cross_entropy(model(features[rows]), labels[rows]).backward()
        for parameter in model.parameters():
            parameter.data -= 2 * (1 - number / len(steps)) * parameter.grad
            parameter.grad = None
    scores = model(tests).detach()
    return torch.nn.functional.cross_entropy(scores, test_labels).item(), (
        scores.argmax(1) == test_labels
    ).float().mean()


def main():
    options = arguments(__doc__, classes=1000, each=1280)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    centres = 0.8 * torch.randn(options.classes, FEATURES)
    labels, test_labels = (torch.arange(options.classes).repeat_interleave(each) for each in (options.each, 50))
    features, tests = (centres[own] + torch.randn(len(own), FEATURES) for own in (labels, test_labels))
    rows = []
    for shuffle, ranks in [(True, 1), ("blocks", 8), ("blocks", 1), (False, 1)]:
        steps = steps_of(len(labels), shuffle, ranks)
        distinct = [
            float(
                np.mean(
                    [
                        len(np.unique(np.concatenate(steps[n : n + run]) // options.each))
                        for n in range(0, len(steps) - run, run)
                    ]
                )
            )
            for run in (1, 10)
        ]
        loss, accuracy = held_out(steps, labels, features, tests, test_labels)
        rows.append([repr(shuffle), ranks, *distinct, f"{loss:.3f}", f"{accuracy:.1%}"])
    print_table(["shuffle", "Ranks", f"Classes in a step of {STEP_ROWS}", "In 10 steps", "Loss", "Accuracy"], rows)


if __name__ == "__main__":
    main()
