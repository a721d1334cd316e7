embed = find_program('embed.py')

# A GPU back end that is built adds these to the library; Meson drops the repeats.
gpu_sources = files(
  'forward/arguments.c',
  'backward/arguments.c',
  'backward/blocks.c',
  'backward/key.c',
  'backward/needs.c',
  'backward/partials.c',
  'backward/passes.c',
  'backward/shape.c',
  'backward/view.c',
  'disk_cache.c',
  'kernel_table.c',
  'key.c',
  'library.c',
  'forward/joined.c',
  'forward/passes.c',
  'forward/pipe.c',
  'products/arguments.c',
  'products/products.c',
  'products/shape.c',
  'provider.c',
  'relayout.c',
  'forward/shape_columns.c',
  'forward/shape_rows.c',
  'forward/shape_windows.c',
  'forward/transposed.c',
)
dl_dep = cc.find_library('dl', required: false)

# In order: each builds on those before it, and on a back end's target header after the first two.
gpu_interface_files = files('../core/ops.h', '../core/philox.h', '../core/sine.h', '../core/windows.h', 'traits.h', 'launch.h')
gpu_ptx_file = files('device/ptx.h')
gpu_base_files = files(
  'device/memory.h',
  'device/formulas.h',
  'device/rare.h',
  'device/steps.h',
  'device/rotation.h',
  'device/records.h',
  'device/statistics.h',
  'device/merge.h',
)
gpu_kernel_files = gpu_base_files + files(
  'device/inner.h',
  'device/forward/staging.h',
  'device/forward/chain.h',
  'device/forward/sectors.h',
  'device/forward/rows.h',
  'device/forward/parts.h',
  'device/forward/strips.h',
  'device/forward/table.h',
  'device/forward/columns.h',
  'device/forward/windows.h',
)
gpu_backward_interface_file = files('backward/launch.h')
gpu_list_files = gpu_backward_interface_file + files('built_in.h', 'general.h')
gpu_backward_files = gpu_base_files + files(
  'device/backward/derivatives.h',
  'device/backward/fold.h',
  'device/backward/merge.h',
  'device/inner.h',
  'device/backward/tiles.h',
  'device/backward/ring.h',
  'device/backward/staging.h',
  'device/backward/operations.h',
  'device/backward/tape.h',
  'device/backward/early.h',
  'device/backward/trips.h',
  'device/backward/chain.h',
  'device/backward/statistic.h',
  'device/backward/rotate.h',
  'device/backward/sums.h',
  'device/backward/walk.h',
)
gpu_product_files = files(
  'products/launch.h',
  'device/memory.h',
  'device/formulas.h',
  'device/products/sums.h',
  'device/products/direct.h',
  'device/products/tiles.h',
  'device/products/few_rows.h',
)
