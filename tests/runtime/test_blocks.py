import pytest
import torch

import harl
from harl.runtime import blocks


@pytest.mark.usefixtures("shared_server")
@pytest.mark.filterwarnings("ignore:.*holds no trial")
def test_a_large_outputs_memory_is_used_again_only_once_nothing_refers_to_it():
    double = harl.jit(lambda x: 2 * x, max_trials=0, work_dir="work", verbose=False)
    x = torch.ones(300, 300)
    double(x)
    held = [double(x)[5], double(x).numpy()[1:], double(x).untyped_storage()]
    address = double(3 * x).data_ptr()
    assert (last := double(4 * x)).data_ptr() == address
    assert last.eq(8).all()
    assert held[0].eq(2).all()
    assert (held[1] == 2).all()
    assert torch.empty(0).set_(held[2]).eq(2).all()


def test_free_blocks_stay_within_their_limit_and_the_newest_stay(monkeypatch):
    monkeypatch.setattr(blocks, "MOST_BYTES", 10_000)
    monkeypatch.setattr(blocks, "_free", {})
    for size in (3000, 4000, 5000, 20_000):
        blocks.lent(size)
    assert [len(each) - blocks.ALIGNMENT for each in blocks._free.values()] == [4000, 5000]
