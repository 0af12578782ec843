import sys

import pytest
from forked_ranks import forked_ranks

# These need megatron-core 0.21, which needs Python 3.12. `make test` runs them in its second environment.
collect_ignore = ["with_megatron"] if sys.version_info < (3, 12) else []


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """In test_X.py, runs a function of X_ranks.py on forked ranks. It gets the data's folder first."""
    name = request.path.stem.removeprefix("test_")
    folder = tmp_path_factory.mktemp(name)
    with forked_ranks(f"{name}_ranks") as run_ranks:
        run_ranks("write_training_data", folder)
        yield lambda function, *arguments, **options: run_ranks(function, folder, *arguments, **options)


@pytest.fixture(scope="module")
def alone(run):
    """By key, the losses of each chat's trained tokens when Megatron's model runs it by itself."""
    return run("losses_alone")[0]
