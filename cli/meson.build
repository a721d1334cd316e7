command_parts = static_library(
  'command',
  'backward.c',
  'check.c',
  'check_backward.c',
  'fill.c',
  'json.c',
  'measure.c',
  'problem.c',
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
  'empty_launch.c',
  'info.c',
  'list.c',
  'main.c',
  'small_calls.c',
  dependencies: command_dep,
  install: true,
)

subdir('tests')
