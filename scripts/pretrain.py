"""Trains the small towers' aligned start, as CLIP was trained: python scripts/pretrain.py

It sees one image each of people and cameras that no other set has, with terse captions, and no identities.
"""

import tempfile

from safetensors.torch import save_file

from unireid.models.small import WEIGHTS
from unireid.study import Study

RECIPE = {
    "image": {"pretrained": False},
    "text": {"pretrained": False},
    "frozen": False,
    "loss": {"name": "info_nce"},
    "heads": {"token_dim": 0},
    "optimiser": {"image_rate": 1e-2, "text_rate": 1e-2},
    "epochs": 8,
    "batch": 128,
    "image_augmentation": {"shift": 1},
    "views": None,
    "divide_from": None,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        study = Study("pretrain", profile="demo", out=out)
        model = study.train(study.stage2(None, "sim_web", **RECIPE)).model
    weights = {
        f"{side}.{name}": tensor.half().cpu().contiguous()
        for side, tower in (("image", model.image), ("text", model.text))
        for name, tensor in tower.trunk.state_dict().items()
    }
    save_file(weights, WEIGHTS)
