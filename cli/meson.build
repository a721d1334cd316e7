command_parts = static_library(
  'command',
  'backward.c',
  'chain_problem.c',
  'chain_text.c',
  'check.c',
  'check_backward.c',
  'check_chain.c',
  'fill.c',
  'json.c',
  'measure.c',
  'names.c',
  'problem.c',
  'signatures.c',
  'sweep.c',
  'workloads.c',
  dependencies: reference_dep,
)
command_dep = declare_dependency(
  include_directories: '.',
  link_with: command_parts,
  dependencies: [reference_dep, normfuse_internal_dep],
)

normfuse_command = executable(
  'normfuse',
  'bench.c',
  'cache.c',
  'empty_launch.c',
  'explain.c',
  'info.c',
  'list.c',
  'main.c',
  'options.c',
  'small_calls.c',
  # A build without GPUs can still clear what another has left.
  have_cuda or have_opencl ? [] : '../src/gpu/disk_cache.c',
  dependencies: command_dep,
  install: true,
  # In the Python package, __main__.py starts it.
  kwargs: get_option('python') ? {'install_dir': python.get_install_dir() / 'normfuse' / 'bin', 'install_tag': 'python-runtime'} : {},
)

if not get_option('python')
  subdir('tests')
endif
