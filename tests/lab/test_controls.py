import re

import torch

from unireid.lab import IdentityOnly, LastingTraits
from unireid.lab.controls import PASSING_WORDS
from unireid.training import custom


def test_lasting_captions_lose_just_what_comes_and_goes(shared_study):
    captions = shared_study.data.training(["sim_witness", "sim_crowd"])["captions"].list.flatten()
    passing = r"bag|backpack|rucksack|umbrella|open| shirt"
    lasting = [PASSING_WORDS.sub("", caption) for caption in captions]
    assert captions.str.contains(passing).mean() > 0.3 and not any(
        re.search(passing, each) for each in lasting
    )
    assert all(new == old for new, old in zip(lasting, captions, strict=True) if not re.search(passing, old))


def test_the_lasting_control_changes_the_captions_alone(shared_study, build):
    arm = shared_study.stage2(shared_study.stage1(), frozen=False)
    plain, control = (build(each).batches[0, 0] for each in (arm, arm.but(objective=custom(LastingTraits))))
    assert torch.equal(plain["pixels"], control["pixels"])
    assert (control["captions"] >= 0).sum() < (plain["captions"] >= 0).sum()


def test_in_the_identity_control_captions_never_reach_the_encoder(shared_study, build):
    objective = build(
        shared_study.stage2(shared_study.stage1(), frozen=False, objective=custom(IdentityOnly))
    )
    objective.train().start_epoch(0)
    terms, weight = objective(next(objective.load([(0, 0)]))), objective.model.image.trunk.top.maps
    reached = {
        name
        for name, term in terms.items()
        if torch.autograd.grad(term, weight, retain_graph=True, allow_unused=True)[0] is not None
    }
    assert reached == {"identity"} and len(objective.identity.batches.images) == len(objective.batches.images)
