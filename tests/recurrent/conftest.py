import pytest

from tests.support.recurrent import subjects

SUBJECTS = subjects()


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]
