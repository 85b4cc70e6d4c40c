from dataclasses import replace

import torch
from lightning import Callback

from lightning_modules.modules.model import HGRU4RECModule
from tests.support import QUIET, TINY


def test_the_judged_weights_are_a_running_mean_of_the_epochs(tiny_run):
    ends = []

    class Keep(Callback):
        def on_train_epoch_end(self, trainer, module):
            ends.append(module.network.items.detach().clone())

    settings = replace(TINY.model, epochs=3, averaging=0.75)
    module = HGRU4RECModule(str(tiny_run.path), settings, store=False)
    QUIET.fit(module, callbacks=[Keep()])
    first, second, third = ends
    expected = 0.75 * (0.75 * first + 0.25 * second) + 0.25 * third
    torch.testing.assert_close(module.averaged.items.data, expected)
