"""A ResNet with timm's names for its layers, shaped by the weights that it is given."""

import itertools

from torch import nn


def _add_convolution(module, names, weights, key, stride=1):
    outputs, inputs, size, _ = weights[f"{key}{names[0]}.weight"].shape
    module.add_module(names[0], nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False))
    module.add_module(names[1], nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, weights, key, stride):
        super().__init__()
        self.depth = 3 if f"{key}conv3.weight" in weights else 2
        for at in range(1, self.depth + 1):
            _add_convolution(self, (f"conv{at}", f"bn{at}"), weights, key, stride if at == self.depth - 1 else 1)
        self.downsample = nn.Sequential()
        if f"{key}downsample.0.weight" in weights:
            _add_convolution(self.downsample, "01", weights, f"{key}downsample.", stride)

    def forward(self, x):
        y = x
        for at in range(1, self.depth + 1):
            y = getattr(self, f"bn{at}")(getattr(self, f"conv{at}")(y.relu() if at > 1 else y))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """Without weights for a classifier it is a backbone, and gives a list of its last feature map."""

    def __init__(self, weights):
        super().__init__()
        _add_convolution(self, ("conv1", "bn1"), weights, "")
        self.conv1.stride, self.maxpool = (2, 2), nn.MaxPool2d(3, 2, 1)
        for stage in range(1, 5):
            keys = (f"layer{stage}.{at}." for at in itertools.count())
            keys = itertools.takewhile(lambda key: f"{key}conv1.weight" in weights, keys)
            blocks = [Block(weights, key, 2 if stage > 1 and not at else 1) for at, key in enumerate(keys)]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.fc = nn.Linear(*weights["fc.weight"].shape[::-1]) if "fc.weight" in weights else None
        self.load_state_dict(weights)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)) if self.fc else [x]
