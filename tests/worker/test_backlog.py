import pytest

from stanchion.worker.backlog import Backlog


def test_jobs_wait_until_one_is_read_and_then_run_in_order_with_their_own_errors():
    backlog, ran = Backlog(), []
    first = backlog.add(lambda: ran.append(1) or ["first"])
    failing = backlog.add(lambda: 1 / 0)
    third = backlog.add(lambda: ran.append(3) or [*first, "third"])
    backlog.add(lambda: ran.append(4))
    assert not ran
    assert list(third) == ["first", "third"] and ran == [1, 3]
    backlog.finish()
    assert ran == [1, 3, 4]
    with pytest.raises(ZeroDivisionError):
        list(failing)
