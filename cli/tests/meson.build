command_cmocka = dependency('cmocka', required: get_option('tests'))
# These tests use fmemopen and Linux's paths.
if not command_cmocka.found() or host_machine.system() == 'windows'
  subdir_done()
endif

test(
  'command-parts',
  executable('test-parts', 'test_parts.c', dependencies: [command_dep, command_cmocka]),
  timeout: 120,
)

# It needs only the standard library of the Python that runs Meson.
if not meson.is_cross_build()
  test(
    'command',
    find_program('python3'),
    args: [files('test_command.py'), normfuse_command],
    timeout: 120,
  )
endif
