"""A program that uses the public interface keeps working."""

import pytest
from contract import surface

OLD = """randori.play()
    env: position 1, keyword, required
    seed: keyword, default 0
"""


@pytest.mark.slow
@pytest.mark.xdist_group("contract")
def test_the_public_interface_is_as_its_snapshot_says(tmp_path, without_ray):
    now = surface.current(tmp_path, without_ray)
    stored = surface.from_text(surface.FILE.read_text("utf-8"))
    found = surface.breaks(stored, now)
    assert not found, "This would break users' programs:\n" + "\n".join(found)
    assert now == stored, f"The interface has grown. If that is meant, run `{surface.RENEW}`."


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("play", "spar", ["randori.play() is gone"]),
        ("seed", "luck", ["randori.play() has lost seed"]),
        ("position 1", "position 2", ["env as `position 1"]),
        ("default 0", "default 1", ["seed as `keyword, default 0`"]),
        ("default 0", "required", ["now has it as `keyword, required`"]),
        ("0\n", "0\n    out: keyword, required\n", ["randori.play() now needs out"]),
        ("0\n", "0\n    out: keyword, default None\n", []),
        ("0\n", "0\nrandori.spar()\n    env: keyword, required\n", []),
        ("required", "default None", []),
        ("seed: ", "seed: position 2, ", []),
    ],
)
def test_only_a_change_that_a_caller_could_notice_is_a_break(old, new, expected):
    found = surface.breaks(surface.from_text(OLD), surface.from_text(OLD.replace(old, new)))
    assert len(found) == len(expected)
    assert all(words in line for words, line in zip(expected, found, strict=True))
