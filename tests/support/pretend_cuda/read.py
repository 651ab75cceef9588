"""The operators whose CUDA source has been read for `rules.py`. The package may call no other on a device.

To add one, find its CUDA function in torch's `native_functions.yaml` and read that. Give `rules.py` whatever it refuses
or waits for that the CPU's does not, and name the file here.

Paths are from `aten/src/ATen/native/` in torch's repository. A name stands for its overloads and its in-place form.
The files were read at mixed revisions, many of them older than torch 2.10. Their dtypes were compared with those that
torch 2.13 tests, in `common_methods_invocations.py`.
"""

SOURCES = {
    # Memory
    "../cuda/EmptyTensor.cpp": "empty empty_strided",
    "cuda/Copy.cu": "copy",  # its rules are in stream.py
    "cuda/CUDAScalar.cu": "_local_scalar_dense",
    "cuda/Shape.cu": "cat",
    "Fill.cpp": "fill zero",
    "cuda/FillKernel.cu": "fill zero",
    "cuda/RangeFactories.cu": "arange linspace logspace",
    "cuda/DistributionTemplates.h": "normal random uniform",
    "cuda/Randperm.cu": "randperm",
    "cuda/TriangularOps.cu": "tril triu",
    # Indexing
    "TensorAdvancedIndexing.cpp": "_index_put_impl index_copy index_fill",
    "TensorAdvancedIndexingUtils.h": "_index_put_impl index",
    "IndexingUtils.h": "_index_put_impl index",
    "cuda/IndexKernel.cu": "_index_put_impl index index_copy index_fill",
    "cuda/IndexKernelUtils.cu": "gather",
    "cuda/Indexing.cu": "_index_put_impl index_select masked_fill",
    "cuda/ScatterGatherKernel.cu": "gather scatter_add",
    "cuda/Embedding.cu": "embedding_dense_backward",
    "cuda/Nonzero.cu": "nonzero nonzero_static",
    "Repeat.h": "repeat_interleave",
    "cuda/Repeat.cu": "repeat_interleave",
    "cuda/Bucketization.cu": "searchsorted",
    "cuda/Sort.cpp": "sort",
    # Element by element, of one tensor
    "cuda/AbsKernel.cu": "abs",
    "cuda/ActivationSiluKernel.cu": "silu",
    "cuda/UnaryFractionKernels.cu": "ceil",
    "cuda/UnaryGeometricCosKernel.cu": "cos",
    "cuda/UnaryGeometricSinKernel.cu": "sin",
    "cuda/UnaryGeometricTanhKernel.cu": "tanh",
    "cuda/UnaryLogKernels.cu": "log",
    "cuda/UnaryOpsKernel.cu": "bitwise_not exp nan_to_num rsqrt sqrt",
    "cuda/UnarySignKernels.cu": "logical_not neg",
    "cuda/UnarySpecialOpsKernel.cu": "sigmoid",
    # Element by element, of several
    "ufunc/add.h": "add sub",
    "cuda/BinaryBitwiseOpsKernels.cu": "bitwise_and bitwise_or bitwise_xor",
    "cuda/BinaryDivFloorKernel.cu": "floor_divide",
    "cuda/BinaryDivTrueKernel.cu": "div",
    "cuda/BinaryMulKernel.cu": "mul",
    "cuda/BinaryRemainderKernel.cu": "remainder",
    "cuda/BinaryShiftOpsKernels.cu": "__rshift__",
    "cuda/CompareEQKernel.cu": "eq ne",
    "cuda/CompareKernels.cu": "ge gt le lt",
    "cuda/ComplexKernel.cu": "complex",
    "cuda/LogAddExpKernel.cu": "logaddexp",
    "cuda/MaxMinElementwiseKernel.cu": "maximum minimum",
    "cuda/PointwiseOpsKernel.cu": "addcmul",
    "Pow.cpp": "pow",
    "cuda/PowKernel.cu": "pow",
    "cuda/StepKernel.cu": "nextafter",
    "TensorCompare.cpp": "where",
    "cuda/TensorCompare.cu": "_assert_async clamp isneginf where",
    # Reductions and scans
    "cuda/Equal.cpp": "equal",
    "cuda/ReduceAMinMaxKernel.cu": "aminmax",
    "cuda/ReduceArgMaxKernel.cu": "argmax",
    "cuda/ReduceLogicKernel.cu": "all any",
    "cuda/ReduceMaxValuesKernel.cu": "amax max",
    "cuda/ReduceMomentKernel.cu": "mean std",
    "cuda/ReduceNormKernel.cu": "linalg_vector_norm",
    "cuda/ReduceSumProdKernel.cu": "sum",
    "cuda/CumsumKernel.cu": "cumsum",
    "cuda/ScanUtils.cuh": "cumsum",
    # Layers
    "cuda/Blas.cpp": "addmm baddbmm bmm mm",
    "cuda/SoftMax.cu": "_softmax _softmax_backward_data",
    "cuda/layer_norm_kernel.cu": "_fused_rms_norm",
    "transformers/cuda/flash_attn/flash_api.cpp": "_flash_attention_backward",  # its rules are in flash.py
}
OPERATORS = {name for names in SOURCES.values() for name in names.split()}
