"""Checks an installed package that was built with CUDA. Run it outside the checkout."""

import copy
import importlib.resources
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import normfuse
import numpy as np


def command(*arguments: str) -> str:
    return subprocess.check_output([Path(sys.prefix, "bin", "normfuse"), *arguments], text=True)


def check_package() -> None:
    x = np.array([-1, 2], np.float32)
    assert np.array_equal(normfuse.run(x, [normfuse.relu()]), [0, 2])
    assert importlib.resources.files("normfuse").joinpath("py.typed").is_file()


def check_command() -> None:
    cuda = json.loads(command("info", "--json"))["backends"]["cuda"]
    # Only a build that has the back end goes looking for the driver.
    assert cuda["available"] or "libcuda" in cuda["reason"], cuda["reason"]
    timed = command("bench", "--json", "--shape=64x512", "--chain=add, rms_norm", "--repeats=1")
    assert json.loads(timed)["results"][0]["checked"]


def check_fuse() -> None:
    import torch
    from normfuse.torch import fuse
    from torch import nn

    if not torch.cuda.is_available():
        print("skipped on CUDA: PyTorch has no GPU")
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        model = nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU()).to(device)
        x = torch.randn(8, 32, 64, 64, device=device)
        torch.testing.assert_close(fuse(copy.deepcopy(model), strict=True)(x), model(x))

    maps = Path("/proc/self/maps").read_text().splitlines()
    runtimes = {line.split()[-1] for line in maps if "/libgomp" in line}
    assert len(runtimes) == 1, f"normfuse and PyTorch don't share their OpenMP runtime: {runtimes}"
    print("OpenMP:", *runtimes)


check_package()
check_command()
if importlib.util.find_spec("torch"):
    check_fuse()
print("works:", normfuse.__file__)
