import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from plans import target

from trainer.bench.cases import Case
from trainer.bench.checks import Check, checks
from trainer.bench.checkup import run_checks
from trainer.bench.contenders import stock_step
from trainer.bench.stock import StockSetting
from trainer.memory.transport import Transport

CPU = torch.device("cpu")


def test_the_benchmark_holds_both_sides_to_one_budget_and_counts_their_work(fitbooth):
    result = fitbooth("bench", "--tiny", "--steps", 1, "--case", "flux", "--case", "flux-tight", "--json")
    ample, tight = json.loads(result.out)
    for row in (ample, tight):
        assert row["ratio"] == pytest.approx(row["stock"]["seconds"] / row["ours"]["seconds"])
        assert max(row["ours"]["peak_bytes"], row["stock"]["peak_bytes"]) <= row["budget_bytes"]
        assert row["ours"]["synchronisations"] == 1 < row["stock"]["synchronisations"]
    assert (ample["stock"]["setting"], tight["stock"]["setting"]) == ("no checkpointing", "all blocks checkpointed")
    assert ample["least_flops"] == ample["ours"]["flops"] <= tight["ours"]["flops"] < tight["stock"]["flops"]


def test_work_is_counted_for_a_card_that_is_not_here(fitbooth):
    [row] = json.loads(fitbooth("bench", "--tiny", "--counts", "--case", "flux", "--json").out)
    assert row["device"] == "H100, traced"
    assert 0 < row["ours"]["bytes_moved"] < row["stock"]["bytes_moved"]


def test_the_stock_loop_trains_on_an_nf4_base():
    case = Case("nf4", "flux1-dev", sections={"data": {"resolution": 32}}, size="tiny")
    plan, model = case.plan(target()), case.model(torch.float32)
    losses = []
    for nf4 in (False, True):
        torch.manual_seed(0)
        losses.append(stock_step(plan, model, Transport(), StockSetting(True, nf4))())
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
    assert losses[1] != losses[0]


EVERY_CHECK = [check.name for check in checks(tiny=True, gpus=0)]
ONE_OF_EACH_KIND = ["levers", "plan-flux-12", "bench-flux-80"]


@pytest.mark.parametrize("names", [ONE_OF_EACH_KIND, pytest.param(EVERY_CHECK, marks=pytest.mark.slow)])
def test_the_gpu_checks_run_at_tiny_size(fitbooth, names):
    result = fitbooth("check", "--out", "report.json", *(f"--case={name}" for name in names))
    report = json.loads(Path("report.json").read_text())
    assert (result.status, report["is_gpu"]) == (0, False), result.err
    assert {name: facts["passed"] for name, facts in report["checks"].items()} == dict.fromkeys(names, True)
    assert report["checks"]["plan-flux-12"]["streaming"]["transfer_seconds"] > 0


def dies(present, device):
    os._exit(9)


def raises(present, device):
    raise torch.OutOfMemoryError("no room")


def passes(present, device):
    return {"passed": True}


def test_a_failing_check_does_not_lose_the_others(tmp_path):
    run_checks([Check(run.__name__, run) for run in (dies, raises, passes)], target(), CPU, tmp_path / "out", 300)
    results = json.loads((tmp_path / "out").read_text())["checks"]
    assert [facts["passed"] for facts in results.values()] == [False, False, True]
    assert "status 9" in results["dies"]["error"] and "no room" in results["raises"]["error"]


def test_a_report_that_cannot_be_written_leaves_no_process_waiting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        run_checks([Check("passes", passes)], target(), CPU, tmp_path / "file/out", 300)
    waiting = multiprocessing.active_children()
    for process in waiting:
        process.kill()
    assert waiting == []
