python = import('python').find_installation(pure: false)

# The library is linked in and not exported, so it can't clash with another copy in the process.
python.extension_module(
  '_native',
  'extension/arrays.c',
  'extension/backward.c',
  'extension/call.c',
  'extension/module.c',
  'extension/prepared.c',
  'extension/staging.c',
  'extension/steps.c',
  'extension/streams.c',
  'extension/torch.c',
  include_directories: [public_include, include_directories('../src')],
  link_with: libnormfuse.get_static_lib(),
  link_args: cc.get_supported_link_arguments('-Wl,--exclude-libs,ALL'),
  dependencies: library_deps,
  limited_api: '3.11',
  subdir: 'normfuse',
  install: true,
  install_tag: 'python-runtime',
)

install_subdir(
  'normfuse',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['__pycache__', 'torch/__pycache__', 'torch/_lowering/__pycache__'],
)
