import sys

import pytest

from fastload.augmentation.rendering import library_kernels
from fastload.augmentation.rendering.kernel_selection import load_kernels


@pytest.fixture(params=["numba", "libraries", "libraries without warpAffine"], scope="module")
def kernels(request):
    """Run the test with each set of CPU kernels."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numba":
            pytest.importorskip("numba", exc_type=ImportError)
        else:
            patch.setitem(sys.modules, "numba", None)
        if "without" in request.param:
            patch.setattr(library_kernels, "_IS_WARP_BEST", False)
        load_kernels.cache_clear()
        assert load_kernels().IS_COMPILED is (request.param == "numba")
        yield
    load_kernels.cache_clear()
