import pytest

from tests.quantization.checkpoints import block_fp8, in_fp8, in_mxfp4


@pytest.fixture(scope="session")
def fp8_llama(llama, tmp_path_factory):
    return in_fp8(llama, tmp_path_factory.mktemp("fp8"), **block_fp8((8, 16)))


@pytest.fixture(scope="session")
def gpt_oss(tmp_path_factory):
    return in_mxfp4(tmp_path_factory.mktemp("mxfp4") / "saved")
