have_opencl = cc.has_header(
  'CL/cl.h',
  args: '-DCL_TARGET_OPENCL_VERSION=120',
  required: get_option('opencl'),
)
backend_summary += {'OpenCL': have_opencl}
if not have_opencl
  subdir_done()
endif

# Each program's files before the target's, and after.
opencl_programs = {
  'source': [[], gpu_kernel_files],
  'product_source': [[], gpu_product_files],
  'backward_source': [gpu_backward_interface_file, gpu_backward_files],
}
foreach name, parts : opencl_programs
  library_sources += custom_target(
    input: [gpu_interface_files, parts[0], 'target.cl', 'portable.cl', gpu_ptx_file, parts[1], 'entry.cl'],
    output: name + '.c',
    command: [embed, '@OUTPUT@', 'nf_opencl_' + name, '@INPUT@'],
  )
endforeach
library_sources += gpu_sources + files('arguments.c', 'backend.c', 'cache.c', 'driver.c', 'kernels.c', 'products.c', 'queue.c')
library_args += '-DNF_HAVE_OPENCL'
library_deps += dl_dep
