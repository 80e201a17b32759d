"""What the paper's argument assumes about people and captions, measured on a simulated world's val people.

None is a contrast between arms, so a world can be built to meet them without being tuned to a verdict.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.data.images import read_images
from unireid.data.simulation.people import PASSING
from unireid.evaluation import score
from unireid.lab.probes import descriptions, look_alike_accuracy
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec, ImageSpec
from unireid.models.towers import ImageTower
from unireid.utils.errors import UserError

PROBE_STEPS, PROBE_BATCH, PROBE_RATE = 200, 64, 5e-3


def premises(model: ReidModel, at_target: ReidModel, data: Catalog) -> pd.DataFrame:
    """`model` is the two-stage arm's, and `at_target` its stage 1 trained on the photo benchmarks instead."""
    spec, scored = model.spec, data.benchmarks["val"]
    captions = next((each for each in scored if each.task == "t2i" and data.is_simulated(each.name)), None)
    if not (captions and model.text):
        raise UserError("The premises are measured on a stage 2 whose simulated target has val people.")
    person, description = (
        captions.gallery["person"],
        descriptions(attributes(data, captions.name, captions.gallery)),
    )
    photo, photo_at_target = (
        pd.Series(
            [score(each, photos)["map"] for photos in scored if photos.task == "i2i"], dtype=float
        ).mean()
        for each in (model, at_target)
    )
    rows = model.embed_images(captions.gallery["path"])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        start = ReidModel(spec.but(heads=HeadSpec(token_dim=0)))
    large, target = (len(data.people(names, "train")) for names in (data.roles.captioned, [captions.name]))
    found = {  # what was measured, then the least and the most that will do
        "People with a look-alike, %": (look_alike_share(person, description), 45, np.inf),
        "Stage 1 tells look-alikes apart, %": (look_alike_accuracy(rows, person, description), 80, np.inf),
        "The least visible thing that comes and goes, %": (
            visibility(spec.image, data, captions).min(),
            85,
            np.inf,
        ),
        "Stage 1's I2I over that of one trained at the target": (photo / photo_at_target, 0.8, np.inf),
        "Stage 1's I2I mAP": (photo, 55, 90),
        "The frozen arm's T2I mAP": (score(model, captions)["map"], 30, 75),
        "The start's T2I mAP over chance": (times_chance(start, captions), 5, np.inf),
        "People in the large captioned set over those in the target": (large / target, 6, np.inf),
    }
    table = [
        (name, value, f"{least} or more" if most == np.inf else f"{least} to {most}", least <= value <= most)
        for name, (value, least, most) in found.items()
    ]
    return pd.DataFrame(table, columns=["premise", "measured", "needed", "holds"]).set_index("premise")


def look_alike_share(person: pd.Series, description: np.ndarray) -> float:
    """The percentage of people who share their description with someone else."""
    return 100 * pd.Series(description).groupby(person.to_numpy()).first().duplicated(keep=False).mean()


def visibility(spec: ImageSpec, data: Catalog, benchmark: Benchmark) -> pd.Series:
    """For each thing that comes and goes, the balanced accuracy of this trunk when it is taught to see it."""
    tables = data.training([benchmark.name]), benchmark.gallery
    pixels, held_out = (read_images(table["path"].tolist(), spec.size) for table in tables)
    labels, truth = (attributes(data, benchmark.name, table)[PASSING] == "yes" for table in tables)
    present = torch.tensor(labels.to_numpy(np.float32))
    loss = nn.BCEWithLogitsLoss(pos_weight=(1 - present).sum(dim=0) / present.sum(dim=0).clamp(min=1))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tower = ImageTower(spec)
        head = nn.Linear(tower.dim, len(PASSING))
        optimiser = torch.optim.AdamW([*tower.parameters(), *head.parameters()], fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PROBE_RATE, PROBE_STEPS)
        for rows in torch.randint(len(pixels), (PROBE_STEPS, PROBE_BATCH)):
            optimiser.zero_grad()
            loss(head(tower(pixels[rows]).pooled), present[rows]).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        found = pd.DataFrame(head(tower.eval()(held_out).pooled).numpy() > 0, columns=PASSING)
    known = [name for name in PASSING if truth[name].nunique() == 2]
    is_right = found == truth.to_numpy()
    return pd.Series(
        {name: 100 * is_right[name].groupby(truth[name].to_numpy()).mean().mean() for name in known}
    )


def times_chance(model: ReidModel, benchmark: Benchmark) -> float:
    """The model's T2I mAP, over that of a random ranking."""
    query, gallery = benchmark.query, benchmark.gallery
    rows = model.embed_texts(query["caption"]), model.embed_images(gallery["path"], "t2i")
    drawn = map(np.random.default_rng(0).standard_normal, (part.shape for part in rows))
    return benchmark.evaluate(*rows).map / benchmark.evaluate(next(drawn), next(drawn)).map
