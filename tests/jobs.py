"""Ways to run one piece of work: by several processes, or cut short."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from unittest import mock

import numpy as np
import pandas as pd
from torch import distributed

from lesion.engine.forward.runner import Runner
from lesion.engine.jobs import job
from lesion.engine.jobs.journal import Journal
from lesion.engine.jobs.processes import Processes


def journalled(folder, work, **options):
    with job.doing(job.Job(Journal(folder), **options)):
        return work()


def together(works, folder=None):
    """Each work in a thread, which stands for a process and talks over gloo. Gives their futures."""
    store = distributed.HashStore()

    def join(rank):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(minutes=2)
        return Processes(distributed.ProcessGroupGloo(store, rank, len(works), options))

    def member(rank):
        journal = Journal(folder) if folder and not rank else None
        with job.doing(job.Job(journal, join(rank))):
            found = works[rank]()
        return found

    with mock.patch.object(cached_property, "__get__", _unlocked), ThreadPoolExecutor(len(works)) as pool:
        return [pool.submit(member, rank) for rank in range(len(works))]


def _unlocked(self, instance, owner=None):
    """Python 3.11 has one lock for all instances, on which threads would wait where processes do not."""
    return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


@contextmanager
def passes(before=lambda count, batch: None):
    """Gives a list that gets each pass's thread. `before` may raise."""
    made, forward = [], Runner.forward

    def counted(runner, batch, *args, **kwargs):
        before(len(made), batch)
        made.append(threading.get_ident())
        return forward(runner, batch, *args, **kwargs)

    with mock.patch.object(Runner, "forward", counted):
        yield made


def stop_at(number):
    def before(count, _):
        if count == number:
            raise KeyboardInterrupt

    return before


def assert_same_result(found, expected, tolerance=0, *, same_order=True):
    """Tables hold the intervals. Without `same_order`, effects that are tied may swap their ranks."""
    assert found.summary["finding"] == expected.summary["finding"]
    assert (found.warnings, found.provenance) == (expected.warnings, expected.provenance)
    assert (list(found.tables), set(found.arrays)) == (list(expected.tables), set(expected.arrays))
    for name, table in expected.tables.items():
        own = found.tables[name]
        if not same_order and {"rank", "label", "effect"} <= set(table):
            np.testing.assert_allclose(own["effect"].abs(), table["effect"].abs(), tolerance, tolerance)
            own, table = (
                x.drop(columns="rank").sort_values("label", ignore_index=True) for x in (own, table)
            )
        pd.testing.assert_frame_equal(own, table, rtol=tolerance, atol=tolerance)
    for name, values in expected.arrays.items():
        np.testing.assert_allclose(found.arrays[name], values, rtol=tolerance, atol=tolerance)
