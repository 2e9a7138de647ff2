import pytest

pytest.register_assert_rewrite("contract.cases", "contract.moments")

from contract import elsewhere  # noqa: E402


@pytest.fixture(scope="session")
def without_ray(tmp_path_factory):
    """Makes a call in a process in which Ray cannot be imported."""
    with elsewhere.process_without_ray(tmp_path_factory.mktemp("elsewhere")) as call:
        yield call
