# Compiling these is the check. The drivers' own types come from their headers, and need none.
pinned = []
if have_cuda and cc.has_header('cublasLt.h', args: cuda_header_args)
  pinned += 'cublaslt.c'
endif
if have_cuda and cc.has_header('nvrtc.h', args: cuda_header_args)
  pinned += 'nvrtc.c'
endif
if have_opencl and cc.has_header('clblast_c.h', args: '-DCL_TARGET_OPENCL_VERSION=120')
  pinned += 'clblast.c'
endif
if cc.has_header_symbol('cblas.h', 'openblas_get_parallel')
  pinned += 'openblas.c'
endif
if pinned != []
  static_library('interfaces', pinned, c_args: library_args, include_directories: private_include)
endif
