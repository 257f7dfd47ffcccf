import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npusim.explore import diff


def names(result):
    return [([op.name for op in m.before], [op.name for op in m.after], m.status) for m in result.matches]


@pytest.fixture
def run_diff(tmp_path, cli):
    def run(before, after, *options):
        paths = [tmp_path / "before.json", tmp_path / "after.json"]
        for path, data in zip(paths, (before, after)):
            path.write_text(json.dumps(data))
        return cli("diff", *paths, *options)

    return run


def test_a_fused_op_is_set_against_all_that_it_replaces(op, report):
    before = report([op("fc"), op("bias", op="add"), op("head"), op("gone")])
    after = report([op("fc", op="matmul+add", sources=["fc", "bias"]), op("head"), op("new")])
    assert sorted(names(diff(before, after))) == [
        ([], ["new"], "added"),
        (["fc", "bias"], ["fc"], "changed"),
        (["gone"], [], "removed"),
        (["head"], ["head"], "same"),
    ]


def test_source_nodes_count_for_more_than_names(op, report):
    before = report([op("op1", 10, sources=["a"]), op("op2", 20, sources=["b"])])
    after = report([op("op1", 20, sources=["b"]), op("op2", 10, sources=["a"])])
    assert names(diff(before, after)) == [(["op2"], ["op1"], "same"), (["op1"], ["op2"], "same")]


def test_ops_without_common_sources_match_by_name(op, report):
    result = diff(report([op("fc", 10, sources=[])]), report([op("fc", 15, sources=["x"])]))
    assert [(match.status, match.change) for match in result.matches] == [("changed", 5)]


_LETTERS = st.sampled_from("abcde")
_OPS = st.lists(st.tuples(_LETTERS, st.integers(0, 99), st.lists(_LETTERS, max_size=3)), max_size=8)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_OPS, _OPS)
def test_every_op_is_matched_once(op, report, first, second):
    before, after = (report([op(name, n, sources=s) for name, n, s in ops]) for ops in (first, second))
    matches = diff(before, after).matches
    assert sorted(id(x) for m in matches for x in (*m.before, *m.after)) == sorted(
        map(id, before.ops + after.ops)
    )
    assert sum(match.change for match in matches) == after.cycles - before.cycles
    assert all(match.status == "same" for match in diff(before, before).matches)


def test_the_command_folds_layers_and_hides_what_is_the_same(op, report, run_diff):
    before = report([op("layer.0/fc", 1000), op("layer.1/fc", 1000), op("steady", 2000)])
    after = report([op("layer.0/fc", 1500), op("layer.1/fc", 1500, bound="dma"), op("steady", 2000)])
    code, out, _ = run_diff(before.to_dict(), after.to_dict())
    assert code == 0 and "steady" not in out
    assert re.search(r"layer\.\*/fc +matmul +matrix +2 +2,000 +3,000 +\+1,000", out)
    assert "was 4,000, +25.0%" in out


@pytest.mark.parametrize(("allowed", "expected"), [("9", 1), ("11", 0)])
def test_a_slowdown_can_fail_the_command(op, report, run_diff, allowed, expected):
    before, after = report([op("fc", 100)]), report([op("fc", 110)])
    assert run_diff(before.to_dict(), after.to_dict(), "--max-slowdown", allowed)[0] == expected


def test_checkpoints_are_compared_phase_by_phase(op, report, run_diff):
    slow, quick = report([op("fc", 100)]).to_dict(), report([op("fc", 40)]).to_dict()
    _, out, _ = run_diff({"prefill": slow, "decode": slow}, {"prefill": slow, "decode": quick}, "--json")
    data = json.loads(out)
    assert data["prefill"]["ops"][0]["status"] == "same"
    assert data["decode"]["ops"][0]["cycles"] == {"before": 100, "after": 40}


def test_files_that_cannot_be_compared_are_refused(op, report, run_diff):
    good = report([op("fc")]).to_dict()
    for other, cause in [
        ({"prefill": good, "decode": good}, "the second prefill and decode"),
        (good | {"format": 99}, "upgrade npusim"),
        ([1, 2], "after.json is not a report"),
    ]:
        code, _, err = run_diff(good, other)
        assert code == 2 and cause in err


def test_other_clocks_are_compared_in_time(op, report, run_diff):
    before = report([op("fc", 1000), op("same", 1000)])
    after = report([op("fc", 1500), op("same", 1000)], clock_hz=2e9).to_dict() | {"seconds": 1.25e-6}
    out = run_diff(before.to_dict(), after)[1]
    assert re.search(r"fc +matmul +matrix +1 +1 us +750 ns +-250 ns", out)
    assert re.search(r"same +matmul +matrix +1 +1 us +500 ns +-500 ns", out)
    ops = json.loads(run_diff(before.to_dict(), after, "--json")[1])["ops"]
    assert ops[0]["seconds"] == pytest.approx({"before": 1e-6, "after": 7.5e-7})


def test_a_slower_layer_is_not_folded_among_faster_ones(op, report, run_diff):
    before, after = (
        report([op(f"layer.{i}/fc", n) for i, n in enumerate(cycles)])
        for cycles in ([900, 900, 900], [100, 1500, 100])
    )
    out = run_diff(before.to_dict(), after.to_dict())[1]
    assert re.search(r"layer\.1/fc +matmul +matrix +1 +900 +1,500 +\+600", out)
    assert re.search(r"layer\.\*/fc +matmul +matrix +2 +1,800 +200 +-1,600", out)
