import pickle
import sys

import numpy as np
import pytest

from tests.helpers import same_weights
from unireid import UserError
from unireid.training import Rehearsal, Stage1Objective, Stage2Objective, custom

SOURCE = """
from unireid.training import Stage2Objective
SCALE = 2
def helper(loss):
    return SCALE * loss
class Mine(Stage2Objective):
    def pair_loss(self, image, text, person):
        return helper(super().pair_loss(image, text, person))
"""


class Scaled(Stage2Objective):
    def setup(self, catalog, by):
        self.by = by

    def pair_loss(self, image, text, person):
        return self.by * super().pair_loss(image, text, person)


class Tidy(Stage1Objective):
    def forward(self, batch):
        return super().forward(batch) | {"tidy": self.online.neck.weight.square().mean()}


@pytest.mark.slow
def test_an_objective_of_ones_own_is_trained_and_cached_by_its_settings(shared_study, two_stage):
    once, twice = (shared_study.train(two_stage.arm.but(objective=custom(Scaled, by=by))) for by in (1, 2))
    assert same_weights(once.model, two_stage.model) and once.folder != twice.folder
    assert np.allclose(twice.losses.iloc[0], 2 * once.losses.iloc[0])
    assert set(twice.record["arm"]["objective"]) == {"name", "code", "settings"}
    assert "tidy" in shared_study.train(shared_study.stage1(objective=custom(Tidy))).losses


def defined(source, file):
    file.write_text(source)
    exec(compile(source, file, "exec"), names := {"__name__": "__main__"})
    return custom(names["Mine"])


def test_an_edit_is_a_new_run_and_a_comment_is_not(tmp_path):
    first = defined(SOURCE, tmp_path / "a.py")
    assert defined(SOURCE.replace("* loss", "*  loss  # why"), tmp_path / "b.py").code == first.code
    for number, edit in enumerate([("= 2", "= 3"), ("* loss", "+ loss"), ("(image, text", "(text, image")]):
        assert defined(SOURCE.replace(*edit), tmp_path / f"{number}.py").code != first.code
    assert issubclass(pickle.loads(pickle.dumps(first)).kind, Stage2Objective)


VALUES = [
    "torch.tensor(2)",
    "torch.tensor(2).bfloat16()",
    "torch.nn.Softplus(2)",
    "functools.partial(pow, 2)",
    "functools.cache(lambda: 2)",
    "torch.no_grad()(lambda: 2)",
    "types.SimpleNamespace(scale=2)",
    "numpy.float32(2)",
    "numpy.full(5000, 2)",
    "pandas.DataFrame({'a': [0]}).assign(b=2)",
    "set(range(2))",
    "decimal.Decimal(2)",
    "collections.defaultdict(int, a=2)",
    "dataclasses.make_dataclass('S', ['scale'])(2)",
    "(lambda by: lambda: by)(2)",
    "(lambda scale=2: scale)",
    "(threading.Lock(), 2)",
    "re.compile(str(2))",
    "types.MappingProxyType(dict(a=2))",
    "torch.vmap(abs, in_dims=2)",
]


@pytest.mark.parametrize("value", VALUES)
def test_any_value_that_the_loss_reads_counts_too(tmp_path, value):
    imports = (
        "import collections, dataclasses, decimal, functools, re, threading, types, numpy, pandas, torch"
    )
    source, edited = (
        imports + SOURCE.replace("= 2", f"= {each}")
        for each in (value, value.replace("=2:", "=9:").replace("2)", "9)"))
    )
    codes = [defined(each, tmp_path / "a.py").code for each in (source, source, edited)]
    assert codes[0] == codes[1] != codes[2]


@pytest.mark.parametrize("use", ["import my_helper", "from my_helper import scaled", ""])
def test_a_helper_of_ones_own_is_followed_but_not_its_docstring(tmp_path, monkeypatch, use):
    call = {"i": "my_helper.scaled", "f": "scaled", "": "my_helper.scaled"}[use[:1]]
    source = use + SOURCE.replace("return helper(", f"{'' if use else 'import my_helper; '}return {call}(")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def code(helper):
        (tmp_path / "my_helper.py").write_text(helper)
        monkeypatch.delitem(sys.modules, "my_helper", raising=False)
        return defined(source, tmp_path / "a.py").code

    helper = "BY = 2\ndef scaled(loss):\n    return BY * loss\n"
    assert code(helper) == code(helper.replace(":", ':\n    "Why."')) != code(helper.replace("2", "90"))


def test_the_name_of_a_keyword_counts(tmp_path):
    sources = [SOURCE.replace("* loss", f"* loss.clamp({name}=0)") for name in ("min", "max")]
    assert len({defined(source, tmp_path / "a.py").code for source in sources}) == 2


def test_a_module_that_a_method_takes_from_a_package_is_followed(tmp_path, monkeypatch):
    source = SOURCE.replace("return helper(", "from my_package import part; return part.scaled(")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/__init__.py").touch()
    codes = set()
    for by in (2, 90):
        (tmp_path / "my_package/part.py").write_text(f"scaled = lambda loss: {by} * loss")
        codes.add(defined(source, tmp_path / "a.py").code)
        del sys.modules["my_package"], sys.modules["my_package.part"]
    assert len(codes) == 2


def test_a_variable_of_the_notebook_counts_only_where_the_loss_reads_it(tmp_path):
    method = "\n    def names(self, terms):\n        return [name for name in terms], lambda part: part\n"
    codes = {
        defined(f"name = part = terms = {value}{SOURCE}{method}", tmp_path / f"{value}.py").code
        for value in (1, 2)
    }
    assert len(codes) == 1

    def made(scale):
        class Enclosed(Stage2Objective):
            def forward(self, batch):
                return {name: scale * term for name, term in super().forward(batch).items()}

        return custom(Enclosed).code

    assert made(1) == made(1) != made(2)


def test_a_notebooks_class_can_be_used_again_after_training(shared_study, two_stage, tmp_path):
    first = defined(SOURCE, tmp_path / "a.py")
    shared_study.train(two_stage.arm.but(objective=first))
    assert custom(first.kind).code == first.code


def test_an_arm_keeps_the_values_that_its_loss_had_when_it_was_made(shared_study, two_stage, tmp_path):
    live = (first := defined(SOURCE, tmp_path / "a.py")).kind
    live.pair_loss.__globals__["SCALE"] = 6
    arms = [two_stage.arm.but(objective=each, epochs=1) for each in (first, custom(live))]
    before, after = (shared_study.train(arm).losses.iloc[0] for arm in arms)
    assert np.allclose(after, 3 * before) and custom(live).code == arms[1].objective.code


def test_a_wrong_objective_is_explained(shared_study):
    with pytest.raises(UserError, match="'by'"):
        custom(Scaled, bye=2)
    with pytest.raises(UserError, match="subclass of Stage1Objective"):
        shared_study.train(shared_study.stage1(objective=custom(Scaled, by=1)))
    with pytest.raises(UserError, match="frozen=False"):
        shared_study.train(shared_study.stage2(shared_study.stage1(), objective=custom(Rehearsal)))
