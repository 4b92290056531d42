import itertools

from lesion import progress


def test_a_log_gets_the_time_that_is_left_every_half_minute(monkeypatch, capsys):
    clock = itertools.count(step=20)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    assert list(progress.Progress("Working", shown=True).track("abcde", 5)) == list("abcde")
    assert capsys.readouterr().err.splitlines() == [
        "Working...",
        "Working: 40%, about 0:01:00 left",
        "Working: 80%, about 0:00:20 left",
    ]
