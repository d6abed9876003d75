"""With this folder on PYTHONPATH, every process of a server runs on the simulated GPU."""

import wrapt


@wrapt.when_imported("sglang")
def simulate(sglang):
    import simulated_gpu

    simulated_gpu.install()
    if sglang.__version__.startswith("0.4."):
        simulated_gpu.install_kernel_libraries()
