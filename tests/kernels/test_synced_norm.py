from support import TINY_CNN
from support.ranks import Align, on_ranks


def test_a_group_that_spans_replicas_has_the_statistics_and_gradients_of_one_batch():
    cases = {
        "fused": {},
        "plain": {"execution.fast_paths": {"synced_norm": False}},
        "fused, bf16": {"execution.precision": "bf16"},
    }
    results = on_ranks(2, {name: Align(TINY_CNN | {"train.norm_batch": "auto"} | keys) for name, keys in cases.items()})
    assert all(result.aligned for result in results.values())
    assert results["fused"].rounding == results["plain"].rounding == {}
