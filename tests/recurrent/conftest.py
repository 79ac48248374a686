import pytest

from tests.support.recurrent import subjects

SUBJECTS = subjects()


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames:
        test = metafunc.function.__name__
        cases = [
            pytest.param(subject, id=name, marks=[pytest.mark.gpu] * (test in subject.gpu_only))
            for name, subject in SUBJECTS.items()
        ]
        metafunc.parametrize("subject", cases)
