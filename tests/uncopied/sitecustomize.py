"""With this folder on PYTHONPATH, a speculative server starts without the kernel library."""

import sgl_kernel

sgl_kernel.copy_all_layer_kv_cache_cpu = lambda *args, **kwargs: None
