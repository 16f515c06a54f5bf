"""Downloads each model by name, and writes it as fp32 ONNX."""

import shutil
import warnings

from huggingface_hub import hf_hub_download

DETR_SIZE = 384, 512


def _export(module, path, input, shape, outputs, batched=False):
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, x):
            return tuple(map(self.model(x).get, outputs))

    axes = {name: {0: "batch"} for name in [input, *outputs]} if batched else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            (module if batched else Exported()).eval(),
            (torch.zeros(shape),),
            str(path),
            input_names=[input],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def _resnet(repository, prefix=""):
    from safetensors.torch import load_file

    from .resnet import ResNet

    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    return ResNet({key.removeprefix(prefix): each for key, each in weights.items() if key.startswith(prefix)})


def resnet18(path):
    _export(_resnet("timm/resnet18.a1_in1k"), path, "image", (1, 3, 224, 224), ["logits"], batched=True)


def resnet50(path):
    _export(_resnet("timm/resnet50.a1_in1k"), path, "image", (1, 3, 224, 224), ["logits"], batched=True)


def minilm(path, file="model.onnx"):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def vit(path):
    from transformers import ViTForImageClassification

    module = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager")
    _export(module, path, "image", (1, 3, 224, 224), ["logits"])


def detr(path):
    """Its backbone is timm's, which would need torchvision, so ours takes those weights."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    name = "facebook/detr-resnet-50"
    config = DetrConfig.from_pretrained(name)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    module = DetrForObjectDetection.from_pretrained(name, config=config, attn_implementation="eager")
    module.model.backbone.model = _resnet(name, "model.backbone.conv_encoder.model.")
    _export(module, path, "image", (1, 3, *DETR_SIZE), ["logits", "pred_boxes"])


def whisper(path):
    from transformers import WhisperModel

    module = WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager").encoder
    _export(module, path, "input_features", (1, 80, 3000), ["last_hidden_state"])
