import pytest
import torch

from hgru_gym._support.devices import one_thread, using_threads


def test_one_thread_gives_the_others_back_after_an_error():
    with using_threads(2):
        with pytest.raises(ValueError, match="inside 1"), one_thread():
            raise ValueError(f"inside {torch.get_num_threads()}")
        assert torch.get_num_threads() == 2
