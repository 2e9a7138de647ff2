import sys

import pytest

from randori.distributed.ray_actor import is_compiling


@pytest.mark.parametrize(
    ("module", "file", "expected"),
    [
        ("numba.core.compiler", r"C:\Python\Lib\numba\core\compiler.py", True),
        ("simulator", "/home/numba/core/simulator.py", False),
    ],
)
def test_a_compile_is_known_by_its_module_on_any_system(module, file, expected):
    names = {"__name__": module, "look": lambda: is_compiling(sys._getframe())}
    assert eval(compile("look()", file, "eval"), names) is expected
