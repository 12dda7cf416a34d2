from fixtures import ROOT, run_python

BARE = """
import runpy, sys
absent = "duckdb deltalake polars av simplejpeg xxhash safetensors threadpoolctl click rich"
sys.modules.update(dict.fromkeys(absent.split()))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_it_runs_on_the_cpu_device_without_the_lakes_libraries():
    output = run_python(
        BARE, ROOT / "tools/gpu_check.py", "--device", "cpu", "--size", 48, "--steps", 2, "--threads", 2
    )
    assert output.count("\nok ") == 18 and output.count("img/s") == 4 and output.count("clips/s") == 2
