"""What there is to run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Program:
    module: str
    environment: dict = field(default_factory=dict)


# Each name is a function of cases/MODULE.py. The slowest come first, so that they start first.
PROGRAMS = {
    "compiled": Program("torch_compile"),
    "reduce_overhead": Program("torch_compile"),
    "generate": Program("frameworks"),
    "lightning": Program("frameworks"),
    "loader_workers": Program("torch_processes"),
    "shared_tensors": Program("torch_processes"),
    "resnet": Program("workloads"),
    "jax_training": Program("jax_programs"),
    "jax_libraries": Program("jax_programs"),
    "cupy_kernels": Program("cupy_programs"),
    "cupy_libraries": Program("cupy_programs"),
    "numba": Program("numba_programs"),
    "triton_kernel": Program("triton_programs"),
    "triton_tma": Program("triton_programs"),
    "gpt": Program("workloads"),
    "mlp": Program("workloads"),
    "misc": Program("workloads"),
    "linalg": Program("torch_libraries"),
    "rnn": Program("torch_libraries"),
    "flash_attention": Program("torch_libraries"),
    "cudnn_attention": Program("torch_libraries"),
    "graphs": Program("torch_graphs"),
    "malloc_async": Program("torch_memory", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "expandable_segments": Program(
        "torch_memory", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    ),
    "out_of_memory": Program("torch_memory"),
    "pinned_loader": Program("torch_processes"),
    "fft": Program("workloads"),
    "minimal": Program("workloads"),
}


@dataclass(frozen=True)
class Suite:
    module: str
    shards: int
    least_native_passes: int


# Each name is a function of suites/MODULE.py. Both sides of all shards together fill 16 cores.
SUITES = {
    "op_db": Suite("operators", shards=6, least_native_passes=2000),
    "op_db_fft": Suite("operators", shards=1, least_native_passes=40),
    "numba_tests": Suite("numba_suite", shards=1, least_native_passes=50),
}
