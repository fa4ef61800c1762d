import json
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


def test_the_stock_loop_trains_on_an_nf4_base():
    case = Case("nf4", "flux1-dev", sections={"data": {"resolution": 32}}, size="mid")
    plan, model = case.plan(target()), case.model(torch.float32)
    losses = []
    for nf4 in (False, True):
        torch.manual_seed(0)
        losses.append(stock_step(plan, model, Transport(), StockSetting(True, nf4))())
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
    assert losses[1] != losses[0]


def test_every_gpu_check_runs_at_tiny_size(fitbooth):
    result = fitbooth("check", "--out", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert (result.status, report["is_gpu"]) == (0, False), result.err
    assert {name: facts["passed"] for name, facts in report["checks"].items()} == {
        check.name: True for check in checks(tiny=True, gpus=0)
    }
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
