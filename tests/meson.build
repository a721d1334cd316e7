cmocka_dep = dependency('cmocka', required: get_option('tests'))
if not cmocka_dep.found()
  subdir_done()
endif

suite = executable(
  'normfuse-test',
  'forward/activations.c',
  'api/aliasing.c',
  'backward/cases.c',
  'backward/checker.c',
  'backward/errors.c',
  'backward/records.c',
  'forward/cases.c',
  'forward/checker.c',
  'gpu/compiled.c',
  'gpu/cuda.c',
  'gpu/cuda_pipes.c',
  'gpu/cuda_sharing.c',
  'api/errors.c',
  'forward/geometries.c',
  'forward/large.c',
  'harness/main.c',
  'forward/numerics.c',
  'forward/onnx.c',
  'forward/onnx_operators.c',
  'products/convolution.c',
  'products/errors.c',
  'products/cpu.c',
  'products/cuda.c',
  'products/linear.c',
  'products/routes.c',
  'forward/promises.c',
  'api/queries.c',
  'forward/generator.c',
  'forward/programs.c',
  'forward/random.c',
  'forward/records.c',
  'forward/special_generator.c',
  'forward/stacked.c',
  'forward/odd_rows.c',
  'forward/transposed.c',
  'forward/unfolded.c',
  'api/selection.c',
  'api/streams.c',
  'api/tensors.c',
  'api/threads.c',
  'api/views.c',
  'steps/dropout.c',
  'steps/dtypes.c',
  'steps/errors.c',
  'steps/extremes.c',
  'steps/loss.c',
  'steps/masks.c',
  'steps/pooling.c',
  'steps/quantize.c',
  'steps/rotations.c',
  'harness/buffer.c',
  'harness/compiled.c',
  'harness/cuda_driver.c',
  'harness/defaults.c',
  'harness/geometry.c',
  'harness/gradients.c',
  'harness/onnx_file.c',
  'harness/routes.c',
  'harness/suite.c',
  'harness/system.c',
  'harness/table.c',
  'harness/trial.c',
  dependencies: [cmocka_dep, normfuse_internal_dep, reference_dep],
)

onnx_args = get_option('onnx_cases') == '' ? [] : ['--onnx', get_option('onnx_cases')]

# OpenCL comes first because compiling its kernels takes longest. An absent target is a skip.
foreach target : ['opencl', 'cuda', 'cpu:avx512', 'cpu:avx2', 'cpu:neon', 'cpu:portable']
  name = target.replace(':', '-')
  priority = target == 'opencl' ? 1 : 0
  test(name, suite, args: [target, '^onnx/', '^backward'], timeout: 2700, priority: priority)
  test(name + '-backward', suite, args: [target, 'backward'], timeout: 2700, priority: priority)
  test(name + '-onnx', suite, args: [target, 'onnx/', onnx_args], timeout: 900)
  test(name + '-quick', suite, args: [target, '--quick'], suite: 'quick', timeout: 1800)
  test(name + '-brief', suite, args: [target, '--quick', '^geometries/'], suite: 'brief', timeout: 600)
  test(name + '-large', suite, args: [target, '--large'], suite: 'large', timeout: 1800, is_parallel: false)
endforeach

# Products go to OpenBLAS, if it is installed, only when its thread count suits the stream. The one
# test left out is of the default setting, and runs with each level above.
test(
  'cpu-openblas',
  suite,
  args: ['cpu', 'products', '^wide_vectors_do_without_openblas'],
  env: {'NORMFUSE_BLAS': 'library', 'OPENBLAS_NUM_THREADS': '1'},
  timeout: 900,
)

test(
  'cpu-million-calls',
  suite,
  args: ['cpu', '--count', '1000000', 'threads/'],
  env: {'OMP_WAIT_POLICY': 'passive'},
  timeout: 900,
)

# PoCL obeys this variable, and so stands in for devices that allow only small work-groups.
small_groups = {
  '64': ['each_kernel_fuses_steps', 'records_merge'],
  '224': ['geometries/each_kernel_fuses_steps/rows', '^rows_of'],
}
foreach limit, filters : small_groups
  test(
    'opencl-groups-of-' + limit,
    suite,
    args: ['opencl', '--quick', filters],
    env: {'POCL_MAX_WORK_GROUP_SIZE': limit},
    timeout: 900,
  )
endforeach

test(
  'opencl-products-in-groups-of-64',
  suite,
  args: ['opencl', 'products_linear/many_tiles', 'products_linear/a_few_tokens'],
  env: {'POCL_MAX_WORK_GROUP_SIZE': '64'},
  timeout: 900,
)

add_test_setup('default', exclude_suites: ['quick', 'brief', 'large'], is_default: true)

# The other tests read ELF files, or stand in for Linux's drivers.
if host_machine.system() == 'windows'
  subdir_done()
endif

if add_languages('cpp', required: false, native: false)
  test('header-as-c++', executable('header', 'api/header.cpp', dependencies: normfuse_dep, cpp_args: '-Wpedantic'))
endif

subdir('abi')
subdir('docs')
subdir('fuzz')
subdir('interfaces')
subdir('llama')
subdir('machines')
subdir('planning')
