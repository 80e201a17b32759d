"""Several processes. Run as a script, this file is what each of them does."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from unireid.training.building import build_objective
from unireid.training.team import Team, joining

from conftest import KINDS, arm_of
from unireid.cli import main
from unireid.study import Study, runs
from unireid.training.loop import take_step


def updates(out, device):
    """The losses and the change of every weight in two plain gradient steps, for each kind of run."""
    # 9 pairs cannot be split evenly. On a CPU batch norm sees only its own process's part.
    changes = {"stage1.precision": "fp32", "stage2.precision": "fp32", "stage2.batch": 9}
    changes |= {"image.neck": False, "stage2.fixed_head_norm": True}
    if device == "cuda":
        changes |= {"image.neck": True, "stage2.batch": 8, "stage2.fixed_head_norm": False}
    study, found = Study("test", profile="smoke", out=out, device=device, overrides=changes), {}
    for kind in KINDS:
        objective = build_objective(arm_of(study, kind), study.data, None, torch.device(device))
        objective.team.synchronise_batch_norm(objective, torch.device(device))
        before = torch.nn.utils.parameters_to_vector(objective.parameters()).detach()
        optimiser = torch.optim.SGD(objective.parameter_groups())
        objective.prepare(study.folder)
        objective.train().start_epoch(0)
        losses = [take_step(objective, optimiser, batch) for batch in objective.load([(0, 0), (0, 1)])]
        found[kind] = losses, torch.nn.utils.parameters_to_vector(objective.parameters()).detach() - before
    return found


def updates_of_two(out, device):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, __file__, out, device], check=True, timeout=600)
    return [torch.load(out / f"{rank}.pt", map_location=device) for rank in (0, 1)]


def assert_same_update(alone, first, second):
    assert torch.equal(first[1], second[1])
    torch.testing.assert_close(first[0], alone[0], rtol=1e-3, atol=1e-3)
    assert (first[1] - alone[1]).norm() < 1e-3 * alone[1].norm()


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return updates(tmp_path_factory.mktemp("one"), "cpu"), *updates_of_two(
        tmp_path_factory.mktemp("two"), "cpu"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_two_processes_make_the_update_of_one(found, kind):
    assert_same_update(*(each[kind] for each in found))


@pytest.mark.parametrize("count", [1, 7, 8])
def test_parts_are_of_one_size_and_make_up_the_batch(count):
    parts = torch.stack([Team(rank, 4).mine(torch.arange(count)) for rank in range(4)])
    assert parts.flatten()[:count].tolist() == list(range(count))


def test_the_study_command_trains_on_two_processes(tmp_path, capsys):
    options = ["--profile", "smoke", "--only", "04", "--device", "cpu", "--out", str(tmp_path)]
    assert main(["study", *options, "--processes", "2", "--train-only"]) == 0
    records = [json.loads(file.read_text()) for file in tmp_path.glob("smoke/runs/*/run.json")]
    assert [record["processes"] for record in records] == [2] * 16
    assert main(["study", *options, "--dry-run"]) == 0 and "0 runs to train" in capsys.readouterr().out


def test_two_studies_in_one_folder_train_a_run_once(open_study, monkeypatch, capsys):
    first, second, train, trainings = open_study(), open_study(), runs.train, []
    rival = threading.Thread(target=second.train, args=[second.stage1()])

    def while_a_rival_starts(*given, **options):
        trainings.append(1)
        rival.start()
        while rival.is_alive() and "Waiting for another study" not in capsys.readouterr().err:
            rival.join(0.05)
        return train(*given, **options)

    monkeypatch.setattr(runs, "train", while_a_rival_starts)
    first.train(first.stage1())
    rival.join()
    assert len(trainings) == 1


if __name__ == "__main__":
    with joining(torch.device(sys.argv[2])) as team:
        torch.save(updates(Path(sys.argv[1]), sys.argv[2]), Path(sys.argv[1]) / f"{team.rank}.pt")
