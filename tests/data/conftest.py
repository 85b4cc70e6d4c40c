from pathlib import Path

import pytest


@pytest.fixture
def shared_data() -> Path:
    """The folder of real logs beside the checkout, which is not part of the project."""
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real logs are not here")
    return folder
