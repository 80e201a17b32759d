import pytest
import torch

from tests.helpers import golden
from unireid.models.heads import TokenHead
from unireid.models.specs import NOT_A_CANDIDATE, Features

MISC = golden("rde_misc")


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def official_head(case):
    names = {
        "fc": "skip",
        "linear": "skip",
        "mlp.layers.0": "mlp.0",
        "mlp.bns.0": "mlp.1",
        "mlp.layers.1": "mlp.3",
    }
    weights = {
        f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": double(value)
        for key, value in case["weights"].items()
    }
    head = TokenHead(4, 6).double()
    head.load_state_dict(weights)
    return head


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_image_head_matches_the_official_code(mode):
    case = MISC["tse_image"]
    tokens, attention = double(case["tokens"]), double(case["class_attention_row"])
    selected = Features(tokens[:, 0], tokens[:, 1:], attention[:, 1:]).top(3)
    torch.testing.assert_close(
        official_head(case).train(mode == "train")(selected), double(case[f"output_{mode}"])
    )


def test_text_head_matches_the_official_code():
    case = MISC["tse_text"]
    tokens, ids = double(case["tokens"]), torch.tensor(case["token_ids"])
    attention = double(case["end_token_attention_row"]).masked_fill(
        (ids == 0) | (ids >= 49406), NOT_A_CANDIDATE
    )
    words = (attention != NOT_A_CANDIDATE).sum(dim=1)
    found = official_head(case).eval()(Features(tokens[:, 0], tokens, attention).top(4), words)
    torch.testing.assert_close(found, double(case["output_eval"]))
