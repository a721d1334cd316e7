library_sources += files('cublaslt.c', 'routes.c', 'split_route.c', 'tensor_cores.c')

# wgmma exists on sm_90a alone, so this module has no PTX for later GPUs.
if '90' in cuda_architectures
  fatbin = custom_target(
    input: 'kernels.cu',
    output: 'tensor_cores.fatbin',
    command: [
      nvcc, nvcc_common_args, '-gencode=arch=compute_90a,code=sm_90a',
      '-I@CURRENT_SOURCE_DIR@/../..', '@INPUT@', '-o', '@OUTPUT@',
    ],
    depend_files: [
      gpu_interface_files, gpu_ptx_file,
      '../../gpu/device/memory.h', '../../gpu/device/formulas.h', '../target.cuh',
      'arguments.h', 'epilogue.cuh', 'hopper.cuh', 'in_flight.cuh', 'multiply.cuh', 'repair.cuh',
      'ring.cuh', 'split.cuh', 'strips.cuh',
    ],
  )
  library_sources += custom_target(
    input: fatbin,
    output: 'tensor_cores_fatbin.c',
    command: [embed, '@OUTPUT@', 'nf_cuda_fatbin_tensor_cores', '@INPUT@'],
  )
  library_args += '-DNF_HAVE_SM_90A'
endif
