from unireid.utils import digests


def test_comments_docstrings_and_layout_are_no_change_of_code(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "PACKAGE", tmp_path)

    def digest(source):
        (tmp_path / "loss.py").write_text(source)
        return digests.source_digest.__wrapped__("*.py")

    plain = digest("def loss(x):\n    return 2 * x\n")
    assert digest('"""Module."""\ndef loss(x):\n    """Why."""\n    return (2*x)  # twice\n') == plain
    assert digest("def loss(x):\n    return 3 * x\n") != plain
