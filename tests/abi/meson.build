# The pinned layouts are those of 64-bit Linux, and a sanitizer adds symbols and libraries.
if (
  meson.is_cross_build()
  or host_machine.system() != 'linux'
  or cc.sizeof('void *') != 8
  or get_option('b_sanitize') != 'none'
)
  subdir_done()
endif

abi_check = [
  files('check.py'),
  libnormfuse.get_shared_lib(),
  libnormfuse.get_static_lib(),
  '--',
  cc.cmd_array(),
]
test('abi', find_program('python3'), args: abi_check, timeout: 120)
run_target('pin-abi', command: [find_program('python3'), abi_check], env: {'PIN_ABI': '1'})
