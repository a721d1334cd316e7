embed = find_program('embed.py')

# A GPU back end that is built adds these to the library; Meson drops the repeats.
gpu_sources = files(
  'arguments.c',
  'backward/arguments.c',
  'backward/partials.c',
  'backward/passes.c',
  'backward/shape.c',
  'disk_cache.c',
  'kernel_table.c',
  'key.c',
  'library.c',
  'passes.c',
  'pipe.c',
  'products/arguments.c',
  'products/products.c',
  'products/shape.c',
  'provider.c',
  'shape_columns.c',
  'shape_rows.c',
)
dl_dep = cc.find_library('dl', required: false)

# In order: each builds on those before it, and on a back end's target header after the first two.
gpu_interface_files = files('../core/ops.h', 'launch.h')
gpu_ptx_file = files('kernels/ptx.h')
gpu_base_files = files(
  'kernels/memory.h',
  'kernels/formulas.h',
  'kernels/steps.h',
  'kernels/records.h',
  'kernels/statistics.h',
  'kernels/merge.h',
)
gpu_kernel_files = gpu_base_files + files(
  'kernels/chain.h',
  'kernels/sectors.h',
  'kernels/rows.h',
  'kernels/parts.h',
  'kernels/strips.h',
  'kernels/table.h',
  'kernels/columns.h',
)
gpu_backward_interface_file = files('backward/launch.h')
gpu_list_files = gpu_backward_interface_file + files('built_in.h', 'general.h')
gpu_backward_files = gpu_base_files + files(
  'backward/kernels/derivatives.h',
  'backward/kernels/fold.h',
  'backward/kernels/merge.h',
  'backward/kernels/tiles.h',
  'backward/kernels/chain.h',
  'backward/kernels/statistic.h',
  'backward/kernels/sums.h',
  'backward/kernels/walk.h',
)
gpu_product_files = files(
  'products/launch.h',
  'kernels/memory.h',
  'kernels/formulas.h',
  'products/sums.h',
  'products/direct.h',
  'products/tiles.h',
  'products/few_rows.h',
)
