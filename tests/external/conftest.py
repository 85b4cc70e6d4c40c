import shutil

import pytest

import hgru_gym


@pytest.fixture
def run(boost_run, tmp_path):
    return hgru_gym.Run(shutil.copytree(boost_run.path, tmp_path / "run"))
