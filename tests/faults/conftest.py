import pytest


@pytest.fixture
def seeds(request):
    option = request.config.option
    return range(option.fuzz_seed, option.fuzz_seed + option.fuzz_inputs)
