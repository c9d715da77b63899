"""What Python's results and the reports of shards say of faults, and of what was learned."""

import json
import re

import numpy_kernels

import attncheck

FEW = "--cases 8 --property accuracy --where 'dtype=fp32 tq<=20 tk<=20'"


def test_a_failure_has_its_trigger_and_rank_and_progress_stays_out_of_the_report(tmp_path, capsys):
    (tmp_path / "slow.py").write_text(
        "import time\nfrom numpy_kernels import first_heads_only\ntime.sleep(1.5)\n"
    )
    result = attncheck.verify(
        f"{tmp_path}/slow.py:first_heads_only",
        cases=8,
        properties="accuracy",
        where="hq=4 hkv=2 tq<=20 tk<=20 d=16",
        framework="numpy",
        domain="",
        layout="bthd",
        profile="default",
    )
    (failure,) = result.failures
    assert (failure.rank, result.learned) == ("silent", {})
    assert "hkv!=hq" in failure.trigger.split()
    assert failure.summary.startswith("o is wrong with GQA")
    assert "progress:" in capsys.readouterr().err
    assert "progress:" not in result.report


def test_what_was_learned_passes_as_keywords_and_as_the_decorator(tmp_path):
    def attention(q, k, v):
        assert q.shape[3] == v.shape[3]
        return numpy_kernels.unscaled(q, k, v)

    few = {"cases": 6, "properties": "accuracy", "where": "dtype=fp32 tq<=20 tk<=20"}
    few |= {"framework": "numpy", "in_process": True}
    result = attncheck.verify(attention, **few)
    assert (result.verdict, result.learned) == ("unchecked", {"default_scale": "1"}), result
    (decorator,) = re.findall(r"@(attncheck.declare.*)", result.report)
    assert 'domain="dv=d"' in decorator
    assert attncheck.verify(eval(decorator)(attention), **few).ok
    assert attncheck.verify(attention, domain="dv=d", **few, **result.learned).ok


def test_shards_that_learned_are_no_pass_together(command, tmp_path):
    verify = f"attncheck verify numpy_kernels.py:unscaled {FEW} --declare domain=dv=d"
    for i in (1, 2):
        assert command(f"{verify} --shard {i}/2 --out {tmp_path}/shard-{i}")[0] == 3
    (kernel,) = json.loads((tmp_path / "shard-1/run.json").read_text())["kernels"]
    assert (kernel["verdict"], kernel["learned"]) == ("unchecked", ["default_scale=1"])
    status, text = command(f"attncheck report {tmp_path}")
    assert (status, text.count("--declare default_scale=1")) == (3, 1), text
