"""Writes torch.export archives, and computes what they should give. A script, so that tests need not import torch."""

import sys

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    """With a keyword, a constant, a nested input, an in-place layer, a transposed output and one that is a number."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True))
        self.head = nn.Linear(8, 4)

    def forward(self, image, extra, scale=2, *, mask):
        scores = self.head(self.stem(image).mean((2, 3))) * scale + extra["bias"]
        return {"scores": scores.t(), "best": scores.max(1)[1], "none": None, "batch": image.shape[0], "half": mask + 1}


class Positive(nn.Module):
    def forward(self, x):
        return x.add_(0.25).gt(0).nonzero()


class Awkward(nn.Module):
    """Counts its calls, gives one output twice, and has a view that only a channels_last image allows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, image, pairs):
        flat = image.permute(0, 2, 3, 1).view(-1) * self.calls.add_(1)
        return flat, flat, pairs[1::2] + image[:, 0, 0, 0]


def net():
    torch.manual_seed(0)
    return Net().eval()


def export(folder):
    batch = torch.export.Dim("batch", max=64)
    args, mask = (
        (torch.ones(2, 3, 8, 8).to(memory_format=torch.channels_last), {"bias": torch.ones(2, 4)}, 2),
        torch.ones(4, dtype=torch.bfloat16),
    )
    shapes = {"image": {0: batch}, "extra": {"bias": {0: batch}}, "scale": None, "mask": None}
    torch.export.save(torch.export.export(net(), args, {"mask": mask}, dynamic_shapes=shapes), f"{folder}/net.pt2")
    torch.export.save(torch.export.export(Positive(), (torch.ones(64),)), f"{folder}/positive.pt2")
    args = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last), torch.ones(5)
    awkward = torch.export.export(Awkward(), args, dynamic_shapes=({0: batch}, {0: 2 * batch + 1}))
    torch.export.save(awkward, f"{folder}/awkward.pt2")
    torch.save(net().state_dict(), f"{folder}/weights.pt")

    image, bias = torch.randn(5, 3, 8, 8), torch.randn(5, 4)
    with torch.no_grad():
        results = net()(image, {"bias": bias}, mask=mask)
        convolved = net().stem[0](image)
    np.savez(
        f"{folder}/net.npz",
        image=image,
        extra_bias=bias,
        conv2d=convolved,
        scores=results["scores"],
        best=results["best"],
    )


if __name__ == "__main__":
    export(sys.argv[1])
