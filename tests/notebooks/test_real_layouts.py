"""The cells that only real data reaches, on `laptop_clip`'s downloads in miniature."""

import numpy as np
import pytest

from tests.data.test_laptop_clip import opened, root  # noqa: F401
from tests.notebooks.cells import run_cells


@pytest.mark.slow
def test_scores_are_taken_apart_by_origin_and_by_cameras(opened):  # noqa: F811
    study = opened()
    unfrozen = study.stage2(study.stage1(), frozen=False)
    results = study.run({"ours": unfrozen})
    given = {"study": study, "roles": study.profile.data}

    origins = run_cells("00", "origins =", results=results, **given)["origins"].loc["ours", "cuhk_pedes"]
    assert origins["people"].to_dict() == {"cuhk01": 1, "market1501": 2}
    whole = np.average(origins["mAP"], weights=origins["people"])
    assert whole == pytest.approx(results.averages.loc["ours", "t2i"], abs=1e-3)

    runs = {"unfrozen": study.train(unfrozen)}
    names = run_cells("08", "def two_by_two", "cases =", map_checks={}, runs=runs, **given)
    assert names["checked"].index.tolist() == ["market1501", "cuhk03_np", "cuhk01"]
    assert names["checked"]["transfer, %"].iloc[0] == pytest.approx(100)
    assert len({len(images) for _, images in names["cases"].values()}) == 1
