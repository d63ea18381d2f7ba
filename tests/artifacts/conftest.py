import pytest
from fake_gpu import FakeGpu
from faulty import copy_of

from cosyexport.artifacts import kernels as fused
from cosyexport.artifacts import ladder


@pytest.fixture(scope="module")
def few_trials():
    """The graphs' own checks are tested elsewhere."""
    trials = ladder.graph_trials

    def few(*arguments, **options):
        return (trial for trial in trials(*arguments[:4]) if trial.name == "odd length")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "graph_trials", few)
        patch.setattr(fused, "graph_trials", few)
        yield


@pytest.fixture(scope="module")
def verified(fp16_bundle, tmp_path_factory, few_trials):
    contents = copy_of(fp16_bundle, tmp_path_factory.mktemp("verified") / "bundle")
    ladder.ready_verdicts(contents, gpu := FakeGpu()).require_pass(gpu)
    assert len(gpu.built) == 6
    return contents
