import pytest
import torch

from unireid import UserError
from unireid.training.feature_cache import CACHE_FILE, FeatureCache


def test_the_cache_is_filled_once_and_removed_with_the_checkpoint(two_stage, build, tmp_path, monkeypatch):
    build(two_stage.arm).prepare(tmp_path)
    monkeypatch.setattr(FeatureCache, "fill", lambda *_: pytest.fail("filled again"))
    (objective := build(two_stage.arm)).prepare(tmp_path)
    assert objective.batches[0, 0]["seen"].any() and not (two_stage.folder / CACHE_FILE).exists()


def test_a_cache_that_the_disk_cannot_hold_is_refused_at_once(shared_study, build, tmp_path):
    with pytest.raises(UserError, match="Make room"):
        build(shared_study.stage2(views=10**12, store_gib=1e12)).prepare(tmp_path)


def test_the_cache_gives_the_live_encoders_losses(shared_study, build, tmp_path):
    arm = shared_study.stage2(shared_study.stage1(), precision="fp32")
    stored, live = build(arm), build(arm.but(store_gib=0))
    for objective in (stored, live):
        objective.prepare(tmp_path)
    assert "pixels" not in stored.batches[0, 0] and "pixels" in live.batches[0, 0]
    torch.testing.assert_close(stored(stored.batches[0, 0]), live(live.batches[0, 0]), rtol=1e-2, atol=1e-3)
