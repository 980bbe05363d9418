import subprocess
import sys


def test_the_package_imports_no_framework():
    code = "import sys, ndsgd_kernels.integrations; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"accelerate", "lightning", "transformers"} & set(loaded)
