"""What the scripts in bench/ rely on: their random rows, and the check of a result."""

import chain_random
import pytest
import torch
from checking import Checker, SameChecker, SizeChecker, WrongResultError

NAMES = [chain_random.name_of(1, index) for index in range(40)]


def test_a_random_row_follows_from_its_name_alone() -> None:
    rows, again = ([chain_random.draw(name) for name in names] for names in (NAMES, NAMES[::-1]))
    assert [(r.source, r.inputs) for r in rows] == [(r.source, r.inputs) for r in again[::-1]]
    assert len({row.source for row in rows}) > 30


@pytest.mark.usefixtures("training")
def test_random_rows_run_and_use_every_input(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(chain_random, "X_BYTES", (2e4, 2e5))
    for row in map(chain_random.draw, NAMES):
        inputs = [each.make(row.batch, "cpu") for each in row.inputs]
        results = row.function(*inputs)
        outputs = results if isinstance(results, tuple) else (results,)
        given = [torch.randn_like(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], given)
        assert all(t.isfinite().all() and t.any() for t in (*outputs, *gradients)), row.source


def test_a_check_allows_rounding_and_refuses_more() -> None:
    wanted = torch.randn(64, 64)
    eager = wanted.bfloat16()
    with_nan = eager.index_fill(0, torch.tensor([3]), torch.nan)
    checkers = (
        Checker([[wanted]], [[eager]], 2**-8),
        SizeChecker([[eager]], 0.01),
        SameChecker([[eager]]),
    )
    for checker in checkers:
        checker.check([[eager.clone()]])
        for wrong in (eager * 1.02, with_nan, eager.float(), eager[1:]):
            with pytest.raises(WrongResultError):
                checker.check([[wrong]])
