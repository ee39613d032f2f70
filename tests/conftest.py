import pytest

from tests.support.user import User


@pytest.fixture
def user(tmp_path, sandbox):
    user = User(tmp_path, sandbox)
    yield user
    user.cloud.close()
